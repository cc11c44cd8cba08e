//! The blocks of docs/recipes.md, on samples that are written from each tool's documentation.

use std::io::Write;
use std::sync::Arc;

use parquet::data_type::{ByteArrayType, Int64Type, Int96, Int96Type};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rdkafka::message::{Header, OwnedHeaders};
use rdkafka::producer::{BaseRecord, Producer};
use serde_json::{Value, json};

use crate::support::assert_has;
use crate::support::kafka::{TIMEOUT, Topic};
use crate::support::project::Project;
use crate::support::sagas::Provider;

#[derive(Clone, Copy)]
struct Deposit {
    account: &'static str,
    seq: i64,
    cents: i16,
    /// Of January 2026. No two have the same.
    day: i64,
}

const DEPOSITS: [Deposit; 3] = [
    Deposit { account: "a-1", seq: 1, cents: 150, day: 1 },
    Deposit { account: "b", seq: 1, cents: -700, day: 2 },
    Deposit { account: "a-1", seq: 2, cents: 225, day: 3 },
];
const ACCOUNTS: [&str; 2] = ["a-1|2|3.75|2026-01-03T00:00:00Z", "b|1|-7.00|2026-01-02T00:00:00Z"];
const FROM_ZERO: [&str; 2] = ["a-1|1|3.75|2026-01-03T00:00:00Z", "b|0|-7.00|2026-01-02T00:00:00Z"];

impl Deposit {
    fn time(self) -> String {
        format!("2026-01-0{}T00:00:00Z", self.day)
    }

    fn milliseconds(self) -> i64 {
        1_767_225_600_000 + (self.day - 1) * 86_400_000
    }

    fn amount(self) -> f64 {
        f64::from(self.cents) / 100.0
    }

    fn data(self) -> Value {
        json!({"amount": self.amount()})
    }

    /// Its data as PostgreSQL's CSV has it.
    fn cell(self) -> String {
        format!(r#""{{""Amount"": {}}}""#, self.amount())
    }

    fn flat(self, at: impl Into<Value>) -> String {
        let Deposit { account, seq, .. } = self;
        let (at, amount) = (at.into(), self.amount());
        json!({"account": account, "seq": seq, "type": "Deposited", "at": at, "amount": amount, "note": "}{"})
            .to_string()
    }

    fn item(self) -> Value {
        json!({
            "account": {"S": self.account}, "seq": {"N": self.seq.to_string()}, "type": {"S": "Deposited"},
            "at": {"S": self.time()}, "amount": {"N": self.amount().to_string()},
            "more": {"L": [{"NULL": true}, {"M": {"is": {"BOOL": true}}}, {"NS": ["1"]}]},
        })
    }

    /// A record of `SCHEMA`.
    fn avro(self) -> Vec<u8> {
        let (account, amount) = (sized(self.account.as_bytes()), sized(&self.cents.to_be_bytes()));
        [account, long(self.seq), long(0), long(self.milliseconds()), long(1), amount].concat()
    }
}

/// The TOML under a heading. Its buckets become folders.
fn block(heading: &str, index: usize) -> String {
    let section = include_str!("../../docs/recipes.md").split_once(&format!("# {heading}\n")).unwrap().1;
    let start = section.split("\n## ").next().unwrap().split("```toml\n").nth(index + 1).unwrap();
    start.split_once("```").unwrap().0.replace("s3://", "")
}

fn recipe(heading: &str, index: usize) -> String {
    block("Recipes", 0) + &block(heading, index)
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), Default::default());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
fn assert_gives(project: &Project, counts: [u64; 6], accounts: [&str; 2]) {
    assert_eq!(project.replay(0).counts(), counts);
    assert_eq!(project.table("account"), accounts);
}

#[test]
fn kafka_connect() {
    let project = Project::new(&recipe("Kafka Connect's S3 sink", 0));
    let path = |end: &str| format!("archive/topics/accounts/partition=0/accounts+0+000000000{end}");
    let [first, second, third] = DEPOSITS.map(|own| own.flat(own.time()) + "\n");
    project
        .write(&path("0.json"), first + "null\n")
        .write(&path("0.keys.json"), "\"a-1\"\n\"c\"\n")
        .write(&path("0.headers.json"), "[{\"key\":\"trace\",\"value\":\"1\"}]\n[]\n")
        .write(&path("2.json.gz"), gzip(&second))
        .write(&path("3.json"), third);
    assert_gives(&project, [4, 3, 0, 0, 0, 1], ACCOUNTS);
}

#[test]
fn firehose() {
    let project = Project::new(&recipe("Firehose", 0));
    let path = |end: &str| format!("archive/firehose/2026/01/03/00/accounts-1-2026-01-03-00-00-00-{end}");
    let [first, second, third] = DEPOSITS.map(|own| own.flat(own.milliseconds()));
    project
        .write(&path("0a"), format!("{third}{second}"))
        .write(&path("1b"), [gzip(&first), gzip(&format!("{second}{third}"))].concat());
    assert_gives(&project, [5, 3, 2, 0, 0, 0], ACCOUNTS);
}

#[test]
fn spark() {
    let schema =
        "message spark { required binary account (UTF8); required int64 seq; required int64 amount (DECIMAL(18,2));
        required int96 at; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let mut file = SerializedFileWriter::new(Vec::new(), schema, Default::default()).unwrap();
    let mut group = file.next_row_group().unwrap();
    macro_rules! column {
        ($kind:ty, $values:expr) => {
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<$kind>().write_batch(&$values, None, None).unwrap();
            column.close().unwrap();
        };
    }
    column!(ByteArrayType, DEPOSITS.map(|own| own.account.into()));
    column!(Int64Type, DEPOSITS.map(|own| own.seq));
    column!(Int64Type, DEPOSITS.map(|own| own.cents.into()));
    column!(Int96Type, [2_461_042, 5_373_484, 2_461_044].map(|julian_day| Int96::from(vec![0, 0, julian_day])));
    group.close().unwrap();

    let project = Project::new(&recipe("Spark", 0));
    project
        .write("lake/events/type=Deposited/part-00000-1f-c000.parquet", file.into_inner().unwrap())
        .write("lake/events/type=Deposited/.part-00000-1f-c000.parquet.crc", "crc")
        .write("lake/events/_temporary/0/type=Deposited/part-00001-2e-c000.parquet", "PAR1")
        .write("lake/events/_SUCCESS", "");
    assert_gives(&project, [3, 3, 0, 0, 0, 0], [ACCOUNTS[0], "b|1|-7.00|9999-12-31T00:00:00Z"]);
}

fn wrapped(payload: Value) -> Value {
    json!({"schema": {"type": "struct", "optional": false, "fields": []}, "payload": payload})
}

#[test]
fn debezium_changes() {
    let bare = block("Debezium's change events", 0);
    let envelope = bare.split("\n\n").find(|part| part.starts_with("[sources.changes.envelope]")).unwrap();
    let with_schema = bare.replace(envelope, &block("Debezium's change events", 1));
    let postgres: fn(i64) -> Value = |place| json!({"ts_ms": 0, "lsn": place});
    let mysql = |place| json!({"ts_ms": 0, "file": "mysql-bin.000003", "pos": place / 2, "row": place % 2});
    for source in [postgres, mysql] {
        let change = |op: &str, place, id: i64, name: &str, weight: Option<f64>| {
            let row = json!({"id": id, "name": name, "weight": weight});
            let (before, after) = if op == "d" { (row, Value::Null) } else { (Value::Null, row) };
            Some(json!({"before": before, "after": after, "op": op, "source": source(place)}))
        };
        let changes = [
            change("r", 2, 1, "tea", Some(0.5)),
            change("r", 2, 2, "pot", None),
            change("u", 2, 1, "green tea", Some(0.25)),
            change("u", 3, 1, "black tea", Some(0.75)),
            change("u", 2, 1, "green tea", Some(0.25)),
            change("d", 4, 2, "", None),
            None,
            change("c", 5, 3, "cup", None),
        ];
        for (pipeline, values) in [(&bare, changes.clone()), (&with_schema, changes.map(|own| own.map(wrapped)))] {
            let (project, lines) = (Project::new(pipeline), values.map(|own| format!("{}\n", json!(own))));
            project.write("archive/topics/shop.inventory.products/partition=0/a.json", lines.concat());
            assert_eq!(project.replay(0).counts(), [8, 6, 1, 0, 0, 1]);
            assert_eq!(project.table("product"), ["1|3|black tea|0.75", "3|1|cup|NULL"]);
        }
    }
}

#[test]
fn dynamodb_exports() {
    let project = Project::new(&recipe("DynamoDB", 0));
    let path = |end: &str| format!("archive/AWSDynamoDB/01234567890123-abcdefgh/{end}");
    let [first, second, third] = DEPOSITS.map(|own| format!("{}\n", json!({"Item": own.item()})));
    project
        .write(&path("data/a.json.gz"), gzip(&(third + &second)))
        .write(&path("data/b.json.gz"), gzip(""))
        .write(&path("data/c.json.gz"), gzip(&first))
        .write(&path("manifest-files.json"), r#"{"itemCount":2,"dataFileS3Key":"data/a.json.gz"}"#)
        .write(&path("_started"), "");
    assert_gives(&project, [3, 3, 0, 0, 0, 0], ACCOUNTS);

    let mut untyped = DEPOSITS[1].item();
    (untyped["account"], untyped["amount"]) = (json!({"S": "c"}), json!(5));
    project.write(&path("data/d.json"), json!({"Item": untyped}).to_string()).replay(3);
    assert_has(&project.table("foldline_rejects").concat(), &["DynamoDB"]);
}

#[test]
fn dynamodb_stream_records() {
    let record = |name: &str, image: &str, own: Deposit| {
        json!({"eventName": name, "dynamodb": {image: own.item(), "SequenceNumber": "4".repeat(40)}}).to_string()
    };
    let records = DEPOSITS.map(|own| record("INSERT", "NewImage", own)).concat();
    let project = Project::new(&recipe("DynamoDB", 1));
    project.write("archive/stream/a", records + &record("REMOVE", "OldImage", DEPOSITS[0]));
    assert_gives(&project, [4, 3, 0, 0, 0, 1], ACCOUNTS);
}

#[test]
fn marten() {
    let rows = DEPOSITS.map(|own @ Deposit { account, seq, day, .. }| {
        format!("{day},e{day},s,{seq},{},deposited,2026-01-0{day} 01:00:00+01,{account},t\n", own.cell())
    });
    let header = "seq_id,id,stream_id,version,data,type,timestamp,tenant_id,is_archived\n";
    let tombstone = "4,e4,t,4,{},tombstone,2026-01-04 00:00:00+00,*DEFAULT*,f\n";
    let project = Project::new(&recipe("Marten", 0));
    project.write("mt_events.csv", [header, &rows.concat(), tombstone].concat());
    let accounts = ["a-1/s|2|3.75|2026-01-03T00:00:00Z", "b/s|1|-7.00|2026-01-02T00:00:00Z"];
    assert_gives(&project, [4, 3, 0, 0, 0, 1], accounts);
}

#[test]
fn axon() {
    let rows = DEPOSITS.map(|own @ Deposit { account, seq, day, .. }| {
        format!("{account},{},Account,e{day},com.bank.Events$Deposited,{},{}\n", seq - 1, own.time(), own.cell())
    });
    let header = "aggregate_identifier,sequence_number,type,event_identifier,payload_type,time_stamp,payload\n";
    let other = "c,0,Card,e4,com.bank.Issued,2026-01-04T00:00:00.000Z,{}\n";
    let project = Project::new(&recipe("Axon", 0));
    project.write("axon.csv", [header, &rows.concat(), other].concat());
    assert_gives(&project, [4, 3, 0, 0, 0, 1], FROM_ZERO);
}

#[test]
fn message_db() {
    let rows = DEPOSITS.map(|own @ Deposit { account, seq, day, .. }| {
        format!("{day},{},2026-01-0{day} 00:00:00,account-{account},Deposited,{},,e{day}\n", seq - 1, own.cell())
    });
    let header = "global_position,position,time,stream_name,type,data,metadata,id\n";
    let command = "4,0,2026-01-04 00:00:00,account:command-b,Deposit,,,e4\n";
    let project = Project::new(&recipe("Message DB", 0));
    project.write("messages.csv", [header, &rows.concat(), command].concat());
    assert_gives(&project, [4, 3, 0, 0, 0, 1], FROM_ZERO);
}

const SCHEMA: &str = r#"{"type": "record", "name": "Event", "fields": [
    {"name": "account", "type": "string"},
    {"name": "seq", "type": "long"},
    {"name": "type", "type": {"type": "enum", "name": "Type", "symbols": ["Deposited"]}},
    {"name": "at", "type": {"type": "long", "logicalType": "timestamp-millis"}},
    {"name": "data", "type": ["null", {"type": "record", "name": "Data", "fields": [
        {"name": "amount", "type": {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}}]}]}]}"#;

/// With a text before the other fields.
fn later_schema() -> String {
    SCHEMA.replacen('[', r#"[{"name": "branch", "type": "string"},"#, 1)
}

fn long(number: i64) -> Vec<u8> {
    let (mut rest, mut bytes) = (((number << 1) ^ (number >> 63)) as u64, Vec::new());
    while rest > 127 {
        bytes.push(rest as u8 | 128);
        rest >>= 7;
    }
    bytes.push(rest as u8);
    bytes
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&long(bytes.len() as i64), bytes].concat()
}

fn compress(codec: &str, bytes: &[u8]) -> Vec<u8> {
    match codec {
        "deflate" => {
            let mut encoder = flate2::write::DeflateEncoder::new(Vec::new(), Default::default());
            encoder.write_all(bytes).unwrap();
            encoder.finish().unwrap()
        }
        "zstandard" => zstd::encode_all(bytes, 1).unwrap(),
        // One literal, which may have up to 60 bytes.
        "snappy" => {
            let (length, mut sum) = (bytes.len() as u8, flate2::Crc::new());
            sum.update(bytes);
            [&[length, (length - 1) << 2], bytes, &sum.sum().to_be_bytes()].concat()
        }
        _ => bytes.into(),
    }
}

/// Each block is the number of records that it states, and their bytes.
fn container(schema: &str, codec: &str, blocks: &[(i64, Vec<u8>)]) -> Vec<u8> {
    let entries = ["avro.schema", schema, "avro.codec", codec].map(|text| sized(text.as_bytes())).concat();
    let mut file = [b"Obj\x01".into(), long(2), entries, long(0), vec![7; 16]].concat();
    for (records, bytes) in blocks {
        file.extend([long(*records), sized(&compress(codec, bytes)), vec![7; 16]].concat());
    }
    file
}

#[test]
fn avro_files_in_each_codec_and_by_their_own_schemas() {
    let [first, second, third] = DEPOSITS.map(Deposit::avro);
    for codec in ["null", "deflate", "snappy", "zstandard"] {
        let (project, later) = (Project::new(&recipe("Avro files", 0)), [sized(b"Rome"), third.clone()].concat());
        let blocks = [(1, first.clone()), (2, [&second[..], &first].concat())];
        project
            .write("archive/accounts/a.avro", container(SCHEMA, codec, &blocks))
            .write("archive/accounts/b.avro", container(SCHEMA, codec, &[]))
            .write("archive/accounts/c.avro", container(&later_schema(), codec, &[(1, later)]));
        assert_gives(&project, [4, 3, 1, 0, 0, 0], ACCOUNTS);
    }
}

#[test]
fn an_avro_file_that_is_cut_short_or_damaged_is_an_error() {
    let file = |codec, stated| container(SCHEMA, codec, &[(stated, DEPOSITS.map(Deposit::avro).concat())]);
    let (whole, header) = (file("null", 3), container(SCHEMA, "null", &[]).len());
    let flipped = |mut bytes: Vec<u8>, from_end: usize| {
        *bytes.iter_mut().nth_back(from_end).unwrap() ^= 1;
        bytes
    };
    let cuts = [0, 30, header - 3, header + 1, header + 9, whole.len() - 16, whole.len() - 1];
    let damaged = [
        (flipped(whole.clone(), 0), "marker"),
        (flipped(file("snappy", 3), 20), "checksum"),
        (file("null", 2), "the records that it states"),
        (file("null", 4), ""),
        (file("bzip2", 3), "bzip2"),
    ];
    for (bytes, cause) in cuts.map(|length| (whole[..length].to_vec(), "")).into_iter().chain(damaged) {
        let project = Project::new(&recipe("Avro files", 0));
        assert_has(&project.write("archive/accounts/a.avro", bytes).replay(1).error, &["a.avro", cause]);
    }
}

#[test]
fn an_avro_type_may_be_defined_in_a_column_that_is_not_read() {
    let mut schema: Value = serde_json::from_str(SCHEMA).unwrap();
    let before = json!({"name": "before", "type": schema["fields"][4]["type"]});
    schema["fields"][4]["type"] = json!(["null", "Data"]);
    schema["fields"].as_array_mut().unwrap().insert(0, before);
    let records = DEPOSITS.map(|own| [long(0), own.avro()].concat()).concat();
    let project = Project::new(&recipe("Avro files", 0));
    project.write("archive/accounts/a.avro", container(&schema.to_string(), "null", &[(3, records)]));
    assert_gives(&project, [3, 3, 0, 0, 0, 0], ACCOUNTS);
}

/// A recipe for Kafka, with a topic of its own.
struct Stream {
    topic: Topic,
    project: Project,
}

impl Stream {
    fn new(pipeline: &str) -> Stream {
        let topic = Topic::new(1);
        let topics = pipeline.lines().find(|line| line.starts_with("topics = ")).unwrap();
        let pipeline = pipeline.replace(topics, &format!("topics = ['{}']", topic.name));
        Stream { project: Project::new(&pipeline.replace("kafka:9092", &topic.brokers)), topic }
    }

    fn send(&self, own: Deposit, key: &str, headers: &[(&str, &str)], value: impl AsRef<[u8]>) {
        let add = |all: OwnedHeaders, &(key, value): &(&str, &str)| all.insert(Header { key, value: Some(value) });
        let record = BaseRecord::to(&self.topic.name).key(key).payload(value.as_ref()).timestamp(own.milliseconds());
        let producer = self.topic.producer(&[]);
        assert!(producer.send(record.headers(headers.iter().fold(OwnedHeaders::new(), add))).is_ok());
        producer.flush(TIMEOUT).unwrap();
    }
}

/// The first comes again at the end.
fn redelivered() -> [Deposit; 4] {
    [0, 1, 2, 0].map(|index| DEPOSITS[index])
}

#[test]
#[ignore = "needs Kafka"]
fn debezium_outbox() {
    let [bare, with_schema] = [0, 1].map(|index| Stream::new(&recipe("Debezium's outbox router", index)));
    for own in redelivered() {
        let (id, version) = (own.day.to_string(), own.seq.to_string());
        bare.send(
            own,
            own.account,
            &[("id", &id), ("type", "Deposited"), ("version", &version)],
            own.data().to_string(),
        );
        let payload = if own.seq == 1 { own.data().to_string().into() } else { own.data() };
        let value = wrapped(json!({"payload": payload, "type": "Deposited", "version": own.seq}));
        with_schema.send(own, &wrapped(own.account.into()).to_string(), &[("id", &id)], value.to_string());
    }
    for stream in [bare, with_schema] {
        assert_gives(&stream.project, [4, 3, 1, 0, 0, 0], ACCOUNTS);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn cloudevents() {
    let [structured, binary] = [0, 1].map(|index| Stream::new(&recipe("CloudEvents", index)));
    for own in redelivered() {
        let (source, time) = (format!("/branches/{}", own.day), own.time());
        let attributes = [
            ("ce_specversion", "1.0"),
            ("ce_id", "1"),
            ("ce_source", &source),
            ("ce_type", "Deposited"),
            ("ce_subject", own.account),
            ("ce_time", &time),
        ];
        binary.send(own, "", &attributes, own.data().to_string());
        let mut event: Value = attributes.into_iter().map(|(name, value)| (&name[3..], value)).collect();
        event["data"] = own.data();
        structured.send(own, "", &[("content-type", "application/cloudevents+json")], event.to_string());
    }
    for stream in [structured, binary] {
        assert_gives(&stream.project, [4, 3, 1, 0, 0, 0], ACCOUNTS);
    }
}

#[test]
#[ignore = "needs Kafka"]
fn avro_in_confluents_wire_format() {
    let registry = Provider::new(|heard| {
        let (status, answer) = match heard.line.split(['/', '?']).nth(3).unwrap() {
            _ if !heard.headers.contains(&"authorization: Basic aHVzaA==".into()) => (401, json!({"error_code": 401})),
            "1" => (200, json!({"schema": SCHEMA})),
            "2" => (200, json!({"schema": later_schema()})),
            "3" => (200, json!({"schema": "syntax = \"proto3\";", "schemaType": "PROTOBUF"})),
            _ => (404, json!({"error_code": 40403})),
        };
        (status, answer.to_string())
    });
    let pipeline = recipe("Avro in Confluent's wire format", 0).replace("https://registry:8081", &registry.url);
    let stream = Stream::new(&pipeline.replace("${REGISTRY_CREDENTIALS}", "aHVzaA=="));
    let send = |id: u8, body: &[u8]| stream.send(DEPOSITS[0], "", &[], [&[0, 0, 0, 0, id], body].concat());
    let ([first, second, third], project) = (DEPOSITS.map(Deposit::avro), &stream.project);
    send(1, &first);
    send(2, &[sized(b"Rome"), second].concat());
    send(1, &third);
    let as_json =
        json!({"account": "a-1", "seq": 1, "type": "Deposited", "at": DEPOSITS[0].time(), "data": DEPOSITS[0].data()});
    stream.send(DEPOSITS[0], "", &[], as_json.to_string());
    assert_gives(project, [4, 3, 1, 0, 0, 0], ACCOUNTS);

    send(1, &first[..5]);
    send(1, &[&first[..], b"more"].concat());
    send(3, &first);
    send(9, &first);
    assert_eq!(project.replay(3).counts(), [8, 3, 1, 0, 4, 0]);
    assert_eq!(project.table("account"), ACCOUNTS);
    assert_has(&project.table("foldline_rejects").concat(), &["more bytes", "PROTOBUF", "no schema 9"]);

    let pipeline = project.read("pipeline.toml");
    let refused = project.write("pipeline.toml", pipeline.replace("aHVzaA==", "d3Jvbmc=")).replay(1).error;
    assert!(refused.contains("401") && !refused.contains("d3Jvbmc="), "{refused}");
    project.write("pipeline.toml", pipeline.replace("registry = ", "# ")).replay(3);
    assert_has(&project.table("foldline_rejects").concat(), &["give the source a `registry`"]);
}

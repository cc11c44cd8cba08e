//! Finding files, and reading Parquet.

use std::sync::Arc;

use arrow::array::*;
use arrow::datatypes::{DataType, Field};
use parquet::basic::Compression;
use parquet::data_type::{ByteArrayType, Int96, Int96Type};
use parquet::file::metadata::ParquetMetaDataReader;
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;
use rand::RngExt;

use crate::support::project::{Project, WALLETS, added, parquet};
use crate::support::{assert_has, for_each_seed};

fn texts(values: impl IntoIterator<Item = impl AsRef<str>>) -> ArrayRef {
    Arc::new(StringArray::from_iter_values(values))
}

/// Events that each add 0.25 to the wallet `w`.
fn quarters(versions: std::ops::Range<i64>) -> Vec<(&'static str, ArrayRef)> {
    let same = |text: &str| texts(versions.clone().map(|_| text));
    vec![
        ("aggregate_id", same("w")),
        ("version", Arc::new(Int64Array::from_iter_values(versions.clone()))),
        ("event_type", same("Added")),
        ("payload", same(r#"{"amount": 0.25}"#)),
    ]
}

#[test]
fn every_common_codec_and_page_version_is_read() {
    let project = Project::new(WALLETS);
    let (gzip, brotli, zstd) = Default::default();
    let codecs = [
        Compression::UNCOMPRESSED,
        Compression::SNAPPY,
        Compression::GZIP(gzip),
        Compression::BROTLI(brotli),
        Compression::ZSTD(zstd),
        Compression::LZ4,
        Compression::LZ4_RAW,
    ];
    let kinds = codecs
        .into_iter()
        .flat_map(|codec| [WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0].map(|version| (codec, version)));
    for (first, (codec, version)) in (1..).step_by(3000).zip(kinds) {
        let properties = WriterProperties::builder()
            .set_compression(codec)
            .set_writer_version(version)
            .set_max_row_group_row_count(Some(1300));
        project.write(
            &format!("log/{first:06}.parquet"),
            parquet(quarters(first..first + 3000), Some(properties.build())),
        );
    }
    for workers in ["1", "3"] {
        assert_eq!(
            project.run(&["replay", "pipeline.toml", "--json", "--workers", workers]).exits(0).json()["released"],
            0
        );
        assert_eq!(project.table("wallet"), ["w|42000|10500.00"]);
    }
}

#[test]
fn markers_are_passed_over_and_an_empty_part_is_an_error() {
    let project = Project::new(WALLETS);
    project
        .write("log/day=1/part-0.parquet", parquet(quarters(1..3), None))
        .write("log/none.parquet", parquet(quarters(1..1), None));
    project.write("log/_SUCCESS", "").write("log/day=1/.part-0.parquet.crc", "crc").write("log/part-0.crc", "crc");
    project.write("log/_temporary/0/part-9.parquet", parquet(quarters(3..4), None)).replay(0);
    assert_eq!(project.table("wallet"), ["w|2|0.50"]);

    let before = project.files("out");
    assert_has(
        &project.write("log/part-1.parquet", "").replay(1).error,
        &["log/part-1.parquet", "truncated or unreadable"],
    );
    assert_eq!((project.files("out"), project.table("wallet")), (before, vec!["w|2|0.50".into()]));
}

#[test]
fn an_int96_time_in_the_year_9999_comes_out_the_same() {
    let schema = "message m { required binary aggregate_id (UTF8); required binary version (UTF8); required binary event_type (UTF8); required int96 occurred_at; }";
    let mut writer =
        SerializedFileWriter::new(Vec::new(), Arc::new(parse_message_type(schema).unwrap()), Default::default())
            .unwrap();
    let mut group = writer.next_row_group().unwrap();
    for text in ["k", "1", "E"] {
        let mut column = group.next_column().unwrap().unwrap();
        column.typed::<ByteArrayType>().write_batch(&[text.into()], None, None).unwrap();
        column.close().unwrap();
    }
    let (julian_day, nanoseconds) = (5_373_484, 86_399_999_999_000u64);
    let mut column = group.next_column().unwrap().unwrap();
    column
        .typed::<Int96Type>()
        .write_batch(&[Int96::from(vec![nanoseconds as u32, (nanoseconds >> 32) as u32, julian_day])], None, None)
        .unwrap();
    column.close().unwrap();
    group.close().unwrap();

    let rules = "state = { at = 'timestamp' }\nevents.E.set.at = 'occurred_at'";
    let project = Project::new(
        &WALLETS
            .lines()
            .filter(|line| !line.starts_with("events"))
            .map(|line| if line.starts_with("state") { rules } else { line })
            .collect::<Vec<_>>()
            .join("\n"),
    );
    project.write("log/a.parquet", writer.into_inner().unwrap()).replay(0);
    assert_eq!(project.table("wallet"), ["k|1|9999-12-31T23:59:59.999999Z"]);
}

#[test]
fn files_may_differ_in_their_types_and_payloads_may_be_structs_or_bytes() {
    let with = |version: i64, replaced: Vec<(&'static str, ArrayRef)>| {
        let kept = quarters(version..version + 1)
            .into_iter()
            .filter(|(name, _)| replaced.iter().all(|(other, _)| !other.eq_ignore_ascii_case(name)));
        parquet(kept.chain(replaced.clone()).collect(), None)
    };
    let of_struct = |amount: ArrayRef| {
        Arc::new(StructArray::from(vec![(Arc::new(Field::new("Amount", amount.data_type().clone(), false)), amount)]))
            as ArrayRef
    };
    let decimal = Decimal128Array::from(vec![1500]).with_data_type(DataType::Decimal128(9, 3));
    let project = Project::new(WALLETS);
    project.write(
        "log/1.parquet",
        with(1, vec![("VERSION", Arc::new(UInt8Array::from(vec![1]))), ("payload", of_struct(Arc::new(decimal)))]),
    );
    project.write("log/2.parquet", with(2, vec![("payload", of_struct(Arc::new(Float64Array::from(vec![0.1]))))]));
    project
        .write("log/3.parquet", with(3, vec![("payload", Arc::new(BinaryArray::from(vec![&br#"{"amount":2}"#[..]])))]));
    project.write("log/4.parquet", with(1, vec![("aggregate_id", Arc::new(Int32Array::from(vec![42])))]));
    project.write(
        "log/5.parquet",
        with(1, vec![("aggregate_id", Arc::new(FixedSizeBinaryArray::try_from_iter([[0xab; 16]].iter()).unwrap()))]),
    );
    project.replay(0);
    assert_eq!(project.table("wallet"), ["42|1|0.25", "abababab-abab-abab-abab-abababababab|1|0.25", "w|3|3.60"]);
}

#[test]
fn a_column_that_is_not_needed_is_not_read() {
    let mut bytes = parquet([quarters(1..3), vec![("notes", texts(["some", "text"]))]].concat(), None);
    let metadata = ParquetMetaDataReader::new().parse_and_finish(&bytes::Bytes::from(bytes.clone())).unwrap();
    let (start, length) = metadata.row_group(0).column(4).byte_range();
    bytes[start as usize..][..length as usize].fill(0xff);
    assert_eq!(Project::new(WALLETS).write("log/a.parquet", bytes).replay(0).counts()[1], 2);
}

#[test]
fn a_missing_source_file_or_column_is_an_error_that_names_it() {
    let project = Project::new(WALLETS);
    assert_has(&project.replay(1).error, &["`log` matches no file"]);
    assert_has(&project.write("log/_SUCCESS", "").replay(1).error, &["`log` matches no file"]);
    project.write(
        "log/a.parquet",
        parquet(
            quarters(1..2)
                .into_iter()
                .map(|(name, array)| (if name == "version" { "seq" } else { name }, array))
                .collect(),
            None,
        ),
    );
    assert_has(
        &project.replay(1).error,
        &["a.parquet", "no column `version`", "aggregate_id, seq, event_type, payload"],
    );
    assert_has(&project.write("log/notes.txt", "x").replay(1).error, &["notes.txt", "set `format`"]);
    assert!(!project.path("out").exists());
}

#[test]
fn globs_choose_files_and_paths_give_their_order() {
    let project = Project::empty();
    project.write(
        "a [b]/pipeline.toml",
        WALLETS.replace("url = \"log\"", "url = \"../log/**/day=*\"").replace("\"out\"", "\"../out\""),
    );
    project
        .write("log/x/day=2/e.json", added("w", 1, "2"))
        .write("log/day=1/100% #é.json", added("w", 1, "1"))
        .write("log/other.json", added("v", 1, "3"));
    project.run(&["replay", "a [b]/pipeline.toml"]).exits(3);
    assert_eq!(project.table("wallet"), ["w|1|1.00"]);
    assert_has(&project.table("foldline_rejects")[0], &["fork|", "|x/day=2/e.json:1|"]);
}

#[test]
fn a_damaged_parquet_file_never_crashes_the_program() {
    let sound = parquet(quarters(1..50), None);
    let project = Project::new(WALLETS);
    for_each_seed(120, |seed, random| {
        let mut bytes = sound.clone();
        if seed % 6 == 0 {
            bytes.truncate(random.random_range(0..sound.len()));
        } else {
            (0..3).for_each(|_| bytes[random.random_range(0..sound.len())] = random.random());
        }
        let ran = project.write("log/a.parquet", bytes).run(&["replay", "pipeline.toml"]);
        let is_named = ran.code == 1 && ran.error.contains("a.parquet") && !ran.error.contains("panicked");
        assert!(is_named || (seed % 6 != 0 && matches!(ran.code, 0 | 3)), "seed {seed}: {} {}", ran.code, ran.error);
    });
}

#[test]
fn partition_folders_give_the_columns_that_files_lack() {
    let project = Project::new(WALLETS);
    project.write("log/aggregate_id=a%2Fb/version=9/0.parquet", parquet(quarters(1..2).split_off(1), None));
    project.write(
        "log/aggregate_id=c/0.json",
        added("own", 1, "1") + &added("w", 1, "2").replace("aggregate_id", "other"),
    );
    project.write("log/Aggregate_Id=d/0.csv", "version,event_type,payload\n1,Added,\"{\"\"amount\"\":3}\"\n").replay(0);
    assert_eq!(project.table("wallet"), ["a/b|1|0.25", "c|1|2.00", "d|1|3.00", "own|1|1.00"]);
}

#[test]
#[cfg(unix)]
fn a_broken_link_is_an_error() {
    let project = Project::new(WALLETS);
    std::os::unix::fs::symlink("/nowhere", project.write("log/a.json", added("w", 1, "1")).path("log/2026")).unwrap();
    assert_has(&project.replay(1).error, &["log/2026", "broken link"]);
}

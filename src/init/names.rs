//! What names usually mean. They are compared by their letters and digits alone.

/// The envelope's columns and their other names, the likeliest first.
pub const AGGREGATE_ID: &str = "aggregateid aggregateidentifier aggregateuuid streamid eventstreamid streamuuid \
    streamname stream entityid persistenceid originatorid caseid caseconceptname case aggregate subject";
pub const EVENT_TYPE: &str = "eventtype eventname type payloadtype messagetype detailtype activity activityname \
    conceptname event kind op action operation";
pub const VERSION: &str = "version aggregateversion streamversion sequencenumber eventnumber streamposition \
    streamrevision originatorversion revision sequencenr seqno seqnr seq sequence position eventversion";
pub const EVENT_ID: &str = "eventid eventidentifier eventuuid messageid id uuid";
pub const SCHEMA_VERSION: &str = "schemaversion eventschema payloadrevision eventversion typeversion";
pub const OCCURRED_AT: &str = "occurredat occurredon eventtime eventtimestamp timestamp timetimestamp time createdat \
    created createdon datetime ts tsms at date";
pub const RECORDED_AT: &str = "recordedat recordedon ingestedat insertedat receivedat";
pub const CORRELATION_ID: &str = "correlationid";
pub const CAUSATION_ID: &str = "causationid";
pub const PAYLOAD: &str = "payload data eventdata eventpayload body detail event attributes properties";
/// Objects in which the envelope's columns may be.
pub const METADATA: &str = "metadata meta headers header envelope eventmetadata context";

const AMOUNTS: [&str; 12] =
    ["amount", "price", "total", "cost", "fee", "balance", "tax", "expense", "refund", "discount", "paid", "cents"];
/// An amount with one of these in its name is a level, which does not add up.
const LEVELS: [&str; 5] = ["price", "total", "balance", "rate", "percent"];
const CODES: [&str; 7] = ["id", "code", "zip", "phone", "sku", "number", "key"];

pub fn plain(name: &str) -> String {
    name.replace(|letter: char| !letter.is_alphanumeric(), "")
}

pub fn is_code(name: &str) -> bool {
    CODES.iter().any(|word| name.ends_with(word)) && !name.ends_with("paid")
}

pub fn is_amount(name: &str) -> bool {
    let is_word = |word: &str| {
        // Names come in lower case, so the words of one in camel case are run together.
        let is_in = |amount: &&str| word.ends_with(amount) || (amount.len() > 4 && word.starts_with(amount));
        AMOUNTS.iter().any(is_in) || AMOUNTS.contains(&word.trim_end_matches('s'))
    };
    name.split(|letter: char| !letter.is_alphabetic()).any(is_word) && !is_code(name) && !name.ends_with("count")
        || name.ends_with("discount")
}

pub fn is_in_cents(name: &str) -> bool {
    ["cents", "minor", "pence", "micros"].iter().any(|word| name.contains(word))
}

pub fn adds_up(name: &str) -> bool {
    is_amount(name) && !LEVELS.iter().any(|word| name.contains(word))
}

/// Any text as a name that needs no quotes, as in `order_placed` for `OrderPlaced`. It is empty if nothing is left.
pub fn snake(text: &str) -> String {
    let mut spaced = String::new();
    for letter in text.chars() {
        spaced.extend((letter.is_uppercase() && spaced.ends_with(char::is_lowercase)).then_some(' '));
        spaced.push(letter);
    }
    let words = spaced.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join("_").to_lowercase()
}

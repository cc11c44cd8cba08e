//! Valkey and Redis: a hash for each table. The one that is served is `PREFIX:TABLE`, and a cut-over renames them.

use std::time::Duration;

use redis::{Cmd, Connection, ErrorKind, FromRedisValue, RedisError, cmd};

use super::keyed::{Change, Documents};
use super::{Catalog, Control, Fault, Place};

const TIMEOUT: Duration = Duration::from_secs(10);

/// Starts every script that writes. Its first key is the control record, and its first argument what that must be.
const FENCE: &str = "if (redis.call('GET', KEYS[1]) or '') ~= ARGV[1] then return 0 end";
/// The second argument is the position of the first key that goes. Those before it come with their values.
const PUT: &str = "local gone = tonumber(ARGV[2])
    if gone > 3 then redis.call('HSET', KEYS[2], unpack(ARGV, 3, gone - 1)) end
    if gone <= #ARGV then redis.call('HDEL', KEYS[2], unpack(ARGV, gone)) end";
/// Renames each pair of keys. A table without rows has no key.
const SWAP: &str = "redis.call('SET', KEYS[1], ARGV[2])
    for from = 2, #KEYS, 2 do
        if redis.call('EXISTS', KEYS[from]) == 1 then redis.call('RENAME', KEYS[from], KEYS[from + 1]) end
    end";

pub(super) struct Valkey {
    connection: Connection,
    prefix: String,
}

impl From<RedisError> for Fault {
    fn from(error: RedisError) -> Fault {
        match error.kind() {
            ErrorKind::InvalidClientConfig => Fault::Failed("its url is not valid".into()),
            _ => Fault::Failed(error.to_string()),
        }
    }
}

impl Valkey {
    pub fn connect(url: &str, prefix: &str) -> Result<Valkey, Fault> {
        let connection = redis::Client::open(url)?.get_connection_with_timeout(TIMEOUT / 2)?;
        connection.set_read_timeout(Some(TIMEOUT))?;
        connection.set_write_timeout(Some(TIMEOUT))?;
        Ok(Valkey { connection, prefix: prefix.into() })
    }

    fn ask<T: FromRedisValue>(&mut self, command: &Cmd) -> Result<T, Fault> {
        Ok(command.query(&mut self.connection)?)
    }

    fn served(&self, table: &str) -> String {
        format!("{}:{table}", self.prefix)
    }

    fn kept(&self, space: &str, table: &str) -> String {
        format!("{}:{space}:{table}", self.prefix)
    }

    fn hash(&self, Place { control, space, table }: Place) -> String {
        if control.serving.as_deref() == Some(space) { self.served(&table.name) } else { self.kept(space, &table.name) }
    }

    fn script(&self, body: &str, control: Option<&Control>, keys: &[String]) -> Cmd {
        let mut script = cmd("EVAL");
        script.arg(format!("{FENCE}\n{body}\nreturn 1")).arg(keys.len() + 1).arg(self.served("foldline_sink"));
        script.arg(keys).arg(control.map_or("", |control| &control.text));
        script
    }

    fn run(&mut self, script: &Cmd) -> Result<(), Fault> {
        if self.ask(script)? { Ok(()) } else { Err(Fault::Fenced) }
    }
}

impl Catalog for Valkey {
    fn control(&mut self) -> Result<Option<String>, Fault> {
        self.ask(cmd("GET").arg(self.served("foldline_sink")))
    }

    fn swap(&mut self, old: Option<&Control>, new: &Control) -> Result<(), Fault> {
        self.run(self.script(SWAP, old, &[]).arg(&new.text))
    }

    fn open(&mut self, Place { control, table, .. }: Place) -> Result<(), Fault> {
        let name = self.served(&table.name);
        match control.served_tables().all(|served| served.1 != table.name) && self.ask(cmd("EXISTS").arg(&name))? {
            true => Err(Fault::Taken(format!(
                "no control record says that `{name}` is this sink's, so it is left alone; if it is, delete it"
            ))),
            false => Ok(()),
        }
    }

    fn is_intact(&mut self, at: Place, rows: Option<i64>) -> Result<bool, Fault> {
        let found: i64 = self.ask(cmd("HLEN").arg(self.hash(at)))?;
        Ok(rows.is_none_or(|rows| rows == found))
    }

    fn cut_over(&mut self, old: &Control, new: &Control) -> Result<(), Fault> {
        let away = old.served_tables().map(|(space, table)| [self.served(table), self.kept(space, table)]);
        let here = new.served_tables().map(|(space, table)| [self.kept(space, table), self.served(table)]);
        let pairs: Vec<_> = away.chain(here).flatten().filter(|_| old.serving != new.serving).collect();
        self.run(self.script(SWAP, Some(old), &pairs).arg(&new.text))
    }

    fn remove(&mut self, control: &Control, space: &str, table: &str) -> Result<(), Fault> {
        self.run(&self.script("redis.call('UNLINK', KEYS[2])", Some(control), &[self.kept(space, table)]))
    }
}

impl Documents for Valkey {
    /// A script keeps readers waiting.
    const REQUEST: (usize, usize) = (1000, 1 << 20);

    fn put(&mut self, at: Place, changes: &[Change]) -> Result<(), Fault> {
        let (kept, gone): (Vec<_>, Vec<_>) = changes.iter().partition(|change| change.1.is_some());
        let mut script = self.script(PUT, Some(at.control), &[self.hash(at)]);
        script.arg(3 + 2 * kept.len());
        for (key, document) in kept.into_iter().chain(gone) {
            script.arg(key).arg(document.as_slice());
        }
        self.run(&script)
    }

    fn scan(&mut self, at: Place, each: &mut dyn FnMut(&str, &str)) -> Result<(), Fault> {
        let mut cursor = 0u64;
        loop {
            let page: Vec<(String, String)>;
            (cursor, page) = self.ask(cmd("HSCAN").arg(self.hash(at)).arg(cursor).arg("COUNT").arg(1000))?;
            page.iter().for_each(|(key, document)| each(key, document));
            if cursor == 0 {
                return Ok(());
            }
        }
    }
}

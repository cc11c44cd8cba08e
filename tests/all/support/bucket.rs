//! MinIO and DuckDB, as `scripts/services` provides them.

use std::process::Command;

use foldline_plan::files::Location;
use foldline_stores::{Store, block_on};

use super::project::{Project, Ran};

pub fn setting(name: &str) -> String {
    std::env::var(name).expect("run this through scripts/services")
}

/// A folder of its own in the test bucket.
pub struct Bucket {
    pub url: String,
    pub store: Store,
}

impl Bucket {
    pub fn new() -> Bucket {
        assert!(
            setting("AWS_ENDPOINT_URL").starts_with("http://127.0.0.1:") && setting("AWS_ACCESS_KEY_ID") == "foldline"
        );
        let url = format!("s3://foldline/{:x}", rand::random::<u64>());
        Bucket { store: Store::open(&Location::parse(&url, "/".as_ref()).unwrap(), &Default::default()).unwrap(), url }
    }

    pub fn with_keys(&self, mut command: Command) -> Command {
        command.envs(std::env::vars().filter(|(name, _)| name.starts_with("AWS_")));
        command
    }

    pub fn command(&self, project: &Project, args: &[&str]) -> Command {
        self.with_keys(project.command(args))
    }

    /// `path` may be a whole URL.
    pub fn read(&self, path: &str) -> Vec<u8> {
        block_on(self.store.get(path.trim_start_matches(&self.url).trim_start_matches('/')))
            .unwrap()
            .unwrap_or_else(|| panic!("no {path}"))
            .into()
    }

    pub fn write(&self, path: &str, text: String) {
        block_on(self.store.replace(path, text.into())).unwrap();
    }

    /// A script of the bucket's, after what DuckDB needs to reach its files.
    pub fn script(&self, path: &str) -> String {
        let endpoint = setting("AWS_ENDPOINT_URL").replace("http://", "");
        let access = format!(
            "LOAD httpfs; SET s3_endpoint = '{endpoint}'; SET s3_use_ssl = false; SET s3_url_style = 'path';\n"
        );
        access + &String::from_utf8(self.read(path)).unwrap()
    }
}

/// Runs from another folder than the script's. conda-forge builds the S3 extension itself, so it has no signature.
pub fn duckdb(script: &std::path::Path, sql: &str) -> String {
    let mut command = Command::new("duckdb");
    command
        .current_dir("/")
        .args(["-unsigned", "-bail", "-list", "-noheader", "-init"])
        .arg(script)
        .args(["-c", &format!("SET TimeZone = 'UTC'; {sql}")]);
    Ran::of(&mut command).exits(0).out
}

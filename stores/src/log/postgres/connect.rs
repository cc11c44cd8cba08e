//! A connection to PostgreSQL that blocks, and never for long.

use std::error::Error as _;
use std::time::Duration;

use foldline_plan::log::Postgres;
use futures::TryStreamExt;
use openssl::ssl::{SslConnector, SslMethod, SslVerifyMode};
use postgres_openssl::MakeTlsConnector;
use tokio::runtime::Runtime;
use tokio_postgres::config::{SslMode, TargetSessionAttrs};
use tokio_postgres::{Client, Config, Error};

use crate::log::LogError;
use crate::series::token;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const TIMEOUT: Duration = Duration::from_secs(20);
const LONG_TIMEOUT: Duration = Duration::from_secs(3600);

/// A writer that stalls must not keep the others out. Plans are made once, and perhaps while the tables are empty.
const SETTINGS: &str = "SET default_transaction_isolation = 'read committed'; SET enable_seqscan = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan; SET idle_in_transaction_session_timeout = '5s';
    SELECT set_config('synchronous_commit', 'on', false) WHERE current_setting('synchronous_commit') = 'off'";

pub struct Connection {
    pub client: Client,
    /// Its `application_name`, which no other has.
    pub name: String,
    runtime: Runtime,
    log: String,
}

fn wait<T>(
    runtime: &Runtime,
    log: &str,
    limit: Duration,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, LogError> {
    let failed = |cause, may_pass| Err(LogError::Failed { log: log.into(), cause, may_pass });
    match runtime.block_on(async { tokio::time::timeout(limit, work).await }) {
        Ok(Ok(value)) => Ok(value),
        Err(_) => failed(format!("no answer within {} seconds", limit.as_secs()), true),
        // The detail of a server's error can quote a row.
        Ok(Err(ref error)) if let Some(error) = error.as_db_error() => match &error.code().code()[..2] {
            "22" | "54" => Err(LogError::Unstorable { log: log.into(), cause: error.message().into() }),
            class => failed(error.message().into(), ["08", "25", "40", "53", "55", "57", "58"].contains(&class)),
        },
        Ok(Err(error)) => {
            let may_pass = error.is_closed() || error.source().is_some_and(|cause| cause.is::<std::io::Error>());
            failed(error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}")), may_pass)
        }
    }
}

impl Connection {
    pub fn open(place: &Postgres) -> Result<Connection, LogError> {
        Connection::to(place, TargetSessionAttrs::ReadWrite)
    }

    /// A standby will do.
    pub fn open_to_read(place: &Postgres) -> Result<Connection, LogError> {
        Connection::to(place, TargetSessionAttrs::Any)
    }

    fn to(place: &Postgres, kind: TargetSessionAttrs) -> Result<Connection, LogError> {
        let (log, name) = (format!("{place:?}"), format!("foldline-{}", token()));
        let wrong = |cause: String| LogError::Failed { log: log.clone(), cause, may_pass: false };
        // `require` verifies the certificate and the host's name here, as the stricter modes ask.
        let url =
            place.url.replace("sslmode=verify-full", "sslmode=require").replace("sslmode=verify-ca", "sslmode=require");
        // The parser's message can quote a part of the password.
        let mut config: Config = url.parse().map_err(|_| {
            wrong("its url is not valid\n  hint: write postgres://USER:PASSWORD@HOST:PORT/DATABASE, with %-escapes in the password".into())
        })?;
        config.keepalives_idle(TIMEOUT).keepalives_interval(CONNECT_TIMEOUT).keepalives_retries(3);
        config.application_name(&name).target_session_attrs(kind);
        let mut tls = SslConnector::builder(SslMethod::tls_client()).map_err(|error| wrong(error.to_string()))?;
        match &place.ca {
            Some(ca) => {
                config.ssl_mode(SslMode::Require);
                tls.set_ca_file(ca).map_err(|_| wrong(format!("{} holds no certificate", ca.display())))?;
            }
            None if config.get_ssl_mode() == SslMode::Prefer => tls.set_verify(SslVerifyMode::NONE),
            None => {}
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| wrong(error.to_string()))?;
        let client = wait(&runtime, &log, CONNECT_TIMEOUT, async {
            let (client, connection) = config.connect(MakeTlsConnector::new(tls.build())).await?;
            tokio::spawn(connection);
            client.batch_execute(SETTINGS).await.map(|()| client)
        })?;
        Ok(Connection { client, name, runtime, log })
    }

    pub fn wait<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, LogError> {
        wait(&self.runtime, &self.log, TIMEOUT, work)
    }

    /// For work on a whole table.
    pub fn wait_long<T>(&self, work: impl Future<Output = Result<T, Error>>) -> Result<T, LogError> {
        wait(&self.runtime, &self.log, LONG_TIMEOUT, work)
    }

    /// Hands over the rows of one snapshot, as JSON objects. Both arguments are SQL.
    pub fn read_table(&self, table: &str, columns: &str, each: &mut dyn FnMut(&str)) -> Result<(), LogError> {
        let query = format!("SELECT row_to_json(foldline_row)::text FROM (SELECT {columns} FROM {table}) foldline_row");
        self.wait(self.client.batch_execute("SET enable_seqscan = on; SET TimeZone = UTC; SET lock_timeout = '10s'"))?;
        self.wait_long(async {
            let mut rows = std::pin::pin!(self.client.query_raw(&query, [""; 0]).await?);
            while let Some(row) = rows.try_next().await? {
                each(row.try_get(0)?);
            }
            Ok(())
        })
    }
}

//! A folder on disk or in a bucket.

use std::ops::Range;
use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use bytes::Bytes;
use foldline_plan::files::{Cloud, Location};
use futures::TryStreamExt;
use object_store::aws::{AmazonS3Builder, AwsCredentialProvider};
use object_store::local::LocalFileSystem;
use object_store::path::Path;
use object_store::{GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use tokio::runtime::Runtime;

use crate::Patience;

pub(crate) fn runtime() -> &'static Runtime {
    static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let threads = std::thread::available_parallelism().map_or(1, usize::from).div_ceil(4);
        builder.worker_threads(threads).thread_name("foldline-io").enable_all().build().expect("the I/O threads start")
    });
    &RUNTIME
}

/// Waits for a request from a thread that is not asynchronous.
pub fn block_on<T>(request: impl Future<Output = T>) -> T {
    runtime().block_on(request)
}

pub fn aws_region() -> Option<String> {
    ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|name| std::env::var(name).ok())
}

/// They are found as for S3.
pub fn aws_credentials(region: &str) -> Result<AwsCredentialProvider, String> {
    let client = AmazonS3Builder::from_env().with_region(region).with_bucket_name("unused").build();
    Ok(client.map_err(|error| without_secrets(error.to_string()))?.credentials().clone())
}

#[derive(Debug, thiserror::Error)]
#[error("cannot {action} {location}: {cause}")]
pub struct StoreError {
    action: &'static str,
    location: Location,
    cause: String,
}

impl StoreError {
    fn new(action: &'static str, location: Location, cause: impl ToString) -> Self {
        StoreError { action, location, cause: without_secrets(cause.to_string()) }
    }
}

/// A store's refusal can quote the request, session token and all, and an endpoint can hold a password.
pub fn without_secrets(mut message: String) -> String {
    if let Some(body) = message.find("<?xml").or_else(|| message.find("<Error>")) {
        let element = |name: &str| Some(message.split_once(&format!("<{name}>"))?.1.split_once('<')?.0);
        message = format!(
            "{}{}: {}",
            &message[..body],
            element("Code").unwrap_or("error"),
            element("Message").unwrap_or_default()
        );
    }
    let word = |word: &str| match word.split_once("://") {
        Some((scheme, rest)) => {
            let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
            format!("{scheme}://{}{}", host.rsplit('@').next().unwrap_or(host), path.split('?').next().unwrap_or(path))
        }
        None => word.into(),
    };
    message.split(' ').map(word).collect::<Vec<_>>().join(" ")
}

#[derive(Clone, Debug)]
pub struct File {
    /// From the store's folder; empty if the store's location is this file itself.
    pub path: String,
    pub bytes: u64,
    pub etag: Option<String>,
    /// By the store's own clock.
    pub modified: SystemTime,
}

#[derive(Clone)]
pub struct Store {
    client: Arc<dyn ObjectStore>,
    root: Path,
    location: Location,
    patience: Patience,
}

fn client(location: &Location) -> Result<(Arc<dyn ObjectStore>, Path), Box<dyn std::error::Error>> {
    Ok(match location {
        Location::Local(path) => (Arc::new(LocalFileSystem::new().with_fsync(true)), Path::from_absolute_path(path)?),
        Location::Remote { cloud, bucket, key } => {
            let client: Arc<dyn ObjectStore> = match cloud {
                Cloud::S3 => Arc::new(object_store::aws::AmazonS3Builder::from_env().with_bucket_name(bucket).build()?),
                #[cfg(feature = "gcs")]
                Cloud::Gcs => {
                    Arc::new(object_store::gcp::GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket).build()?)
                }
                #[cfg(not(feature = "gcs"))]
                Cloud::Gcs => return Err("this build lacks Google Cloud Storage; build with --features gcs".into()),
                #[cfg(feature = "azure")]
                Cloud::Azure => Arc::new(
                    object_store::azure::MicrosoftAzureBuilder::from_env().with_container_name(bucket).build()?,
                ),
                #[cfg(not(feature = "azure"))]
                Cloud::Azure => return Err("this build lacks Azure Blob Storage; build with --features azure".into()),
            };
            (client, Path::parse(key)?)
        }
    })
}

impl Store {
    /// Makes no request. Credentials and endpoints come from the environment.
    pub fn open(location: &Location, patience: &Patience) -> Result<Store, StoreError> {
        let (client, root) = client(location).map_err(|cause| StoreError::new("open", location.clone(), cause))?;
        Ok(Store { client, root, location: location.clone(), patience: patience.clone() })
    }

    pub fn location(&self, path: &str) -> Location {
        if path.is_empty() { self.location.clone() } else { self.location.join(path) }
    }

    /// A folder in this one, through the same client.
    pub fn inside(&self, folder: &str) -> Result<Store, StoreError> {
        let root = self.path(folder).map_err(|cause| StoreError::new("open", self.location(folder), cause))?;
        Ok(Store { root, location: self.location(folder), ..self.clone() })
    }

    pub fn is_local(&self) -> bool {
        matches!(self.location, Location::Local(_))
    }

    fn path(&self, path: &str) -> object_store::Result<Path> {
        Ok(Path::parse(format!("{}/{path}", self.root))?)
    }

    /// Runs a request about `path`, again while waiting may help, and names the path if it fails.
    async fn request<T, F>(
        &self,
        action: &'static str,
        path: &str,
        request: impl Fn(Path) -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = object_store::Result<T>>,
    {
        let mut failures = 0;
        loop {
            let cause = match async { request(self.path(path)?).await }.await {
                Ok(value) => {
                    if failures > 0 {
                        self.patience.note_recovery(&self.location.to_string());
                    }
                    return Ok(value);
                }
                Err(cause) => cause,
            };
            let (may_pass, error) = (may_pass(&cause), StoreError::new(action, self.location(path), cause));
            failures += 1;
            let pause = may_pass.then(|| self.patience.pause(&self.location.to_string(), failures, &error)).flatten();
            tokio::time::sleep(pause.ok_or(error)?).await;
        }
    }

    fn file(&self, meta: ObjectMeta) -> File {
        let path =
            meta.location.as_ref().strip_prefix(self.root.as_ref()).unwrap_or_default().trim_start_matches('/').into();
        File { path, bytes: meta.size, etag: meta.e_tag, modified: meta.last_modified.into() }
    }

    /// The files anywhere under `folder`, in the order of their paths.
    pub async fn list(&self, folder: &str) -> Result<Vec<File>, StoreError> {
        self.sorted(self.request("list", folder, |path| self.client.list(Some(&path)).try_collect()).await?)
    }

    /// All files but those in the folders inside `shallow`, which is at the top.
    pub async fn list_around(&self, shallow: &str) -> Result<Vec<File>, StoreError> {
        let request = |path: Path| async move {
            let (top, shallow) = (self.client.list_with_delimiter(Some(&path)).await?, self.path(shallow)?);
            let mut listed = top.objects;
            for folder in top.common_prefixes {
                listed.extend(match folder == shallow {
                    true => self.client.list_with_delimiter(Some(&folder)).await?.objects,
                    false => self.client.list(Some(&folder)).try_collect().await?,
                });
            }
            Ok(listed)
        };
        self.sorted(self.request("list", "", request).await?)
    }

    /// Those whose paths sort after `after`.
    pub async fn list_after(&self, folder: &str, after: &str) -> Result<Vec<File>, StoreError> {
        let request =
            |path| async move { self.client.list_with_offset(Some(&path), &self.path(after)?).try_collect().await };
        self.sorted(self.request("list", folder, request).await?)
    }

    fn sorted(&self, listed: Vec<ObjectMeta>) -> Result<Vec<File>, StoreError> {
        let mut files: Vec<_> = listed.into_iter().map(|meta| self.file(meta)).collect();
        files.sort_by(|left, right| left.path.cmp(&right.path));
        Ok(files)
    }

    pub async fn head(&self, path: &str) -> Result<Option<File>, StoreError> {
        if path.is_empty() && self.root.as_ref().is_empty() {
            return Ok(None);
        }
        let meta = self.request("read", path, |path| async move { if_found(self.client.head(&path).await) }).await?;
        Ok(meta.map(|meta| self.file(meta)))
    }

    pub async fn get(&self, path: &str) -> Result<Option<Bytes>, StoreError> {
        self.request("read", path, |path| async move {
            if_found(async { self.client.get(&path).await?.bytes().await }.await)
        })
        .await
    }

    /// A part of a listed file. Fails if the file has changed since.
    pub async fn get_range(&self, file: &File, range: Range<u64>) -> Result<Bytes, StoreError> {
        if range.is_empty() {
            return Ok(Bytes::new());
        }
        let options = &GetOptions { range: Some(range.into()), if_match: file.etag.clone(), ..GetOptions::default() };
        let request = |path| async move {
            match self.client.get_opts(&path, options.clone()).await {
                Err(object_store::Error::Precondition { .. }) => Ok(None),
                result => result?.bytes().await.map(Some),
            }
        };
        let changed = || StoreError::new("read", self.location(&file.path), "it changed while it was being read");
        self.request("read", &file.path, request).await?.ok_or_else(changed)
    }

    /// Writes a file unless the path is taken, and says whether the path now holds these bytes.
    pub async fn create(&self, path: &str, bytes: Bytes) -> Result<bool, StoreError> {
        self.write_over(path, bytes, None).await
    }

    /// Writes a file if it has this `etag` or, without one, is not there. Says whether it now holds these bytes.
    pub(crate) async fn write_over(&self, path: &str, bytes: Bytes, etag: Option<String>) -> Result<bool, StoreError> {
        let mode =
            etag.map_or(PutMode::Create, |etag| PutMode::Update(UpdateVersion { e_tag: Some(etag), version: None }));
        let (mode, bytes) = (&mode, &bytes);
        let request = |path| async move {
            let Err(error) = self.client.put_opts(&path, bytes.clone().into(), mode.clone().into()).await else {
                return Ok(true);
            };
            // A write that succeeded can still report an error, when a retry meets its own object.
            let is_taken =
                matches!(error, object_store::Error::AlreadyExists { .. } | object_store::Error::Precondition { .. });
            match if_found(async { self.client.get(&path).await?.bytes().await }.await) {
                Ok(stored) if stored.as_ref() == Some(bytes) => Ok(true),
                Ok(_) if is_taken => Ok(false),
                Err(unread) if is_taken => Err(unread),
                _ => Err(error),
            }
        };
        self.request("write", path, request).await
    }

    /// Says whether the file was there to be moved.
    pub async fn rename(&self, from: &str, to: &str) -> Result<bool, StoreError> {
        let request = |to| async move { if_found(self.client.rename(&self.path(from)?, &to).await) };
        Ok(self.request("write", to, request).await?.is_some())
    }

    /// Readers see the old bytes or the new, never a mixture.
    pub async fn replace(&self, path: &str, bytes: Bytes) -> Result<(), StoreError> {
        let bytes = &bytes;
        self.request("write", path, |path| async move { self.client.put(&path, bytes.clone().into()).await.map(drop) })
            .await
    }

    /// Deletes a file if it is there. On disk, so go an interrupted write of it and the folders that are left empty.
    pub async fn delete(&self, path: &str) -> Result<(), StoreError> {
        self.request("delete", path, |path| async move { if_found(self.client.delete(&path).await) }).await?;
        if let Location::Local(root) = &self.location {
            let _ = std::fs::remove_file(root.join(format!("{path}#1")));
            for folder in root.join(path).ancestors().skip(1).take_while(|folder| folder != root) {
                let _ = std::fs::remove_dir(folder);
            }
        }
        Ok(())
    }

    /// On disk, removes the empty folders and interrupted writes under `folder` whose paths are dead. No listing shows them.
    pub fn remove_leftovers(&self, folder: &str, is_dead: &dyn Fn(&str) -> bool) {
        let Location::Local(root) = &self.location else { return };
        for entry in root.join(folder).read_dir().into_iter().flatten().flatten() {
            let path = format!("{folder}/{}", entry.file_name().to_string_lossy());
            if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                self.remove_leftovers(&path, is_dead);
                let _ = is_dead(&path).then(|| std::fs::remove_dir(entry.path()));
            } else if path.rsplit_once('#').is_some_and(|(path, number)| number.parse::<u32>().is_ok() && is_dead(path))
            {
                let _ = std::fs::remove_file(entry.path());
            }
        }
    }

    pub async fn delete_all(&self, paths: Vec<String>) -> Result<(), StoreError> {
        let deletions: Vec<_> = paths.iter().map(|path| self.delete(path)).collect();
        crate::at_once(deletions).await.map(drop)
    }
}

/// A refusal stays, and so does any fault of a disk but its being full.
fn may_pass(error: &object_store::Error) -> bool {
    use std::io::ErrorKind::{Interrupted, NotFound, QuotaExceeded, StorageFull, TimedOut};
    let object_store::Error::Generic { store, source } = error else { return false };
    let causes = || std::iter::successors(Some(&**source as &dyn std::error::Error), |error| error.source());
    if *store == "LocalFileSystem" {
        // A folder can be removed, as empty, just before a file goes into it.
        let mut kinds = causes().filter_map(|cause| cause.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
        return kinds.any(|kind| matches!(kind, Interrupted | NotFound | QuotaExceeded | StorageFull | TimedOut));
    }
    !["400 Bad Request", "401 Unauthorized", "403 Forbidden", "404 Not Found"]
        .iter()
        .any(|status| source.to_string().contains(status))
}

fn if_found<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(object_store::Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}

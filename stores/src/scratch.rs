//! Files for what does not fit in memory. They have no names, so no crash leaves one behind.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use foldline_model::budget::{Disk, Scratch};

struct ScratchFile {
    file: File,
    size: AtomicU64,
    folder: PathBuf,
}

fn explain(folder: &Path, error: io::Error) -> io::Error {
    let hint = "make room there, or give --data another folder, or raise --memory";
    io::Error::new(error.kind(), format!("cannot spill to {}: {error}\n  hint: {hint}", folder.display()))
}

impl Scratch for ScratchFile {
    fn append(&self, bytes: &[u8]) -> io::Result<u64> {
        let offset = self.size.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        self.file.write_all_at(bytes, offset).map(|()| offset).map_err(|error| explain(&self.folder, error))
    }

    fn read(&self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.file.read_exact_at(&mut bytes, offset).map(|()| bytes).map_err(|error| explain(&self.folder, error))
    }

    fn size(&self) -> u64 {
        self.size.load(Ordering::Relaxed)
    }
}

/// The folder is made when the first file is needed.
pub fn disk(folder: PathBuf) -> Disk {
    Box::new(move || {
        let file = std::fs::create_dir_all(&folder).and_then(|()| tempfile::tempfile_in(&folder));
        let file = file.map_err(|error| explain(&folder, error))?;
        Ok(Arc::new(ScratchFile { file, size: AtomicU64::new(0), folder: folder.clone() }))
    })
}

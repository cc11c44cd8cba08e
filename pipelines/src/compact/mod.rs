//! `foldline compact`: decides which layers of an archive stay and which are made, and switches to them in one commit.
//! The format is in [`foldline_stores::compacted`].

mod bucket;
mod lanes;
mod layer;
mod layout;

use std::collections::{HashMap, HashSet};
use std::path::PathBuf;
use std::sync::Arc;

use foldline_plan::Plan;
use foldline_plan::files::Location;
use foldline_plan::kafka::Topics;
use foldline_plan::source::{Medium, Source};
use foldline_sources::Connector;
use foldline_sources::files::FilesSource;
use foldline_sources::kafka::KafkaSource;
use foldline_stores::archive::{Archive, Commit};
use foldline_stores::compacted::{self, Layer, Manifest, REMOVED};
use foldline_stores::position::{Mark, Offsets, SourceFile, TopicPosition, distance};
use foldline_stores::series::{RecordError, Series, token};
use foldline_stores::{Patience, Store, block_on};
use serde::Serialize;

use self::layer::Maker;
use crate::catch_up::Tracker;
use crate::generation::Generations;
use crate::guide::Guide;
use crate::journal::Step;
use crate::{Error, Means, Progress, health};

/// With this many layers, the small ones at the end are made again together with what is new.
const MANY_LAYERS: usize = 8;
/// How long a layer that has been replaced stays for those who are reading it.
const GRACE_MILLISECONDS: i64 = 3_600_000;

#[derive(Debug, Default, Serialize)]
pub struct Compaction {
    pub source: String,
    pub location: String,
    /// What this run has written and read back, and the originals that it has deleted.
    pub new_records: u64,
    pub removed_files: usize,
    /// These are of all layers.
    pub layers: usize,
    pub buckets: usize,
    pub records: u64,
    pub bytes: u64,
}

/// How many of the first layers stay, of which `sound` can. `new` is how much of the source no layer has.
fn staying(sizes: &[u64], sound: usize, mut new: u64) -> usize {
    let mut count = sound;
    while sound >= MANY_LAYERS && count > 0 && new > 0 && sizes[count - 1] <= 2 * new {
        (count, new) = (count - 1, new + sizes[count - 1]);
    }
    count
}

/// The place of each file in the order in which the pipeline has read them, and how many repairs had come before it.
fn read_order(plan: &Arc<Plan>, source: &str) -> Result<HashMap<String, (usize, usize)>, Error> {
    let (all, mut order, mut repairs) = (Generations::open(plan, &Patience::default())?, HashMap::new(), 0);
    let guide = all.are_kept().then(|| Guide::latest(&all.serving_as(plan)?.folder, false)).transpose()?.flatten();
    for (place, step) in guide.into_iter().flat_map(|guide| guide.steps).enumerate() {
        match step {
            Step::File { reader, file } if reader == source => _ = order.entry(file.path).or_insert((place, repairs)),
            Step::Repair(_) => repairs += 1,
            _ => {}
        }
    }
    Ok(order)
}

impl Maker<'_> {
    fn is_current(&self, layer: &Layer) -> bool {
        self.plan.sources[self.source].copies.are_in(&layer.copies)
    }

    /// Also gives the number of the layers that stay.
    fn of_files(
        &self,
        connector: &mut FilesSource,
        layers: &mut Vec<Arc<Layer>>,
        report: &dyn Fn(Progress),
    ) -> Result<usize, Error> {
        let (source, mut files) = (&self.plan.sources[self.source], connector.list_some()?);
        if connector.is_one_file() {
            return Err(Error::refused(
                format!("the url of `{}` names one file", source.name),
                "put it in a folder, and name that",
            ));
        }
        let listed: HashMap<_, _> = files.iter().map(|file| (file.path.clone(), file.clone())).collect();
        if let Some(file) = layers.iter().flat_map(|layer| &layer.files).find(|file| !listed.contains_key(&file.path)) {
            let message =
                format!("the compacted archive has {}, which the url of `{}` leaves out", file.path, source.name);
            return Err(Error::refused(message, "compact with a url that names the whole folder"));
        }
        let is_sound =
            |layer: &&Arc<Layer>| self.is_current(layer) && layer.files.iter().all(|file| listed[&file.path] == *file);
        let (order, old) = (
            read_order(self.plan, &source.name)?,
            layers.iter().flat_map(|layer| &layer.files).map(|file| &file.path).zip(0..),
        );
        let old: HashMap<_, usize> = old.collect();
        // A file that has changed keeps its place.
        files.sort_by_key(|file| {
            (old.get(&file.path).copied().unwrap_or(usize::MAX), order.get(&file.path).map_or(usize::MAX, |own| own.0))
        });
        let size = |files: &[SourceFile]| files.iter().map(|file| file.bytes).sum::<u64>();
        let sizes: Vec<_> = layers.iter().map(|layer| size(&layer.files)).collect();
        let count = staying(&sizes, layers.iter().take_while(is_sound).count(), size(&files[old.len()..]));
        layers.truncate(count);
        let rest = &files[layers.iter().map(|layer| layer.files.len()).sum()..];
        let mut progress = Tracker::new(size(rest), report);
        // A rebuild takes a repair between the same files as the first run did.
        let repairs = |file: &SourceFile| order.get(&file.path).map(|own| own.1);
        for mut files in rest.chunk_by(|before, file| repairs(file).is_none() || repairs(before) == repairs(file)) {
            while !files.is_empty() {
                let layer = self.make(
                    connector,
                    &files.iter().cloned().map(Mark::File).collect::<Vec<_>>(),
                    None,
                    layers.is_empty(),
                    &mut progress,
                )?;
                let are_originals_removed = !layer.files.iter().all(|file| connector.is_present(file));
                files = &files[layer.files.len()..];
                layers.push(Layer { are_originals_removed, ..Layer::clone(&layer) }.into());
            }
        }
        Ok(count)
    }

    fn of_topics(
        &self,
        topics: &Topics,
        archive: &Store,
        layers: &mut Vec<Arc<Layer>>,
        report: &dyn Fn(Progress),
    ) -> Result<usize, Error> {
        let (_, Commit { offsets: mut until, .. }) =
            block_on(Archive::new(archive.clone()).0.latest())?.unwrap_or_default();
        until.retain(|topic, _| topics.names.contains(topic));
        let start = |(topic, end): (&String, &TopicPosition)| {
            (topic.clone(), TopicPosition::at_start(end.id.clone(), end.first.clone()))
        };
        let beginning: Offsets = until.iter().map(start).collect();
        let is_sound = |layer: &&Arc<Layer>| self.is_current(layer) && layer.offsets[1].keys().eq(until.keys());
        let sizes: Vec<_> = layers.iter().map(|layer| distance(&layer.offsets[0], &layer.offsets[1])).collect();
        let new = distance(layers.last().map_or(&beginning, |layer| &layer.offsets[1]), &until);
        let count = staying(&sizes, layers.iter().take_while(is_sound).count(), new);
        layers.truncate(count);
        let from = layers.last().map_or(beginning, |layer| layer.offsets[1].clone());
        if let total @ 1.. = distance(&from, &until) {
            let mut connector = KafkaSource::unparsed(&self.plan.sources[self.source].name, topics, from.clone())?;
            connector.ahead()?;
            layers.push(self.make(
                &mut connector,
                &[Mark::Offsets(until)],
                Some(&from),
                count == 0,
                &mut Tracker::new(total, report),
            )?);
        }
        Ok(count)
    }
}

/// Commits `layers`, and then deletes the files that no reader can be at.
fn switch(manifests: &Series, (number, last): (u64, Manifest), layers: Vec<Arc<Layer>>) -> Result<(), Error> {
    let (store, now, listed) = (&manifests.store, health::now(), block_on(manifests.store.list(""))?);
    let gone =
        last.layers.iter().filter(|old| layers.iter().all(|layer| layer.id != old.id)).map(|old| (old.id.clone(), now));
    let replaced = last.replaced.into_iter().filter(|(_, time)| now - time < GRACE_MILLISECONDS).chain(gone).collect();
    let manifest = Manifest { token: token(), layers, replaced };
    if !block_on(manifests.append(number + 1, &manifest))? {
        return Err(Error::refused(
            format!("another run has compacted {} meanwhile", store.location("")),
            "run one at a time",
        ));
    }
    let kept: HashSet<_> =
        manifest.layers.iter().map(|layer| &*layer.id).chain(manifest.replaced.iter().map(|own| &*own.0)).collect();
    let is_layer = |name: &str| name.len() == 16 && u64::from_str_radix(name, 16).is_ok();
    let is_dead = |path: &String| {
        manifests.number_of(path).is_some()
            || path.split_once('/').is_some_and(|(layer, _)| is_layer(layer) && !kept.contains(layer))
    };
    Ok(block_on(store.delete_all(listed.into_iter().map(|file| file.path).filter(is_dead).collect()))?)
}

/// One of the layers' originals that a process of this machine is writing, as far as Linux shows it.
fn open_for_writing(folder: &Location, layers: &[Arc<Layer>]) -> Option<PathBuf> {
    let Location::Local(folder) = folder else { return None };
    let folder = folder.canonicalize().ok()?;
    let paths: HashSet<_> = layers.iter().flat_map(|layer| &layer.files).map(|file| folder.join(&file.path)).collect();
    let entries = |folder: PathBuf| folder.read_dir().into_iter().flatten().flatten();
    let open = entries("/proc".into()).flat_map(|process| entries(process.path().join("fd")));
    let writing = open.filter(|link| link.metadata().is_ok_and(|link| !link.permissions().readonly()));
    writing.filter_map(|link| link.path().read_link().ok()).find(|path| paths.contains(path))
}

fn compact_source(
    plan: &Arc<Plan>,
    index: usize,
    removes: bool,
    means: &Means,
    report: &dyn Fn(Progress),
) -> Result<Option<Compaction>, Error> {
    let (source, patience, budget) = (&plan.sources[index], Patience::default(), means.budget(plan)?);
    let Some(location) = source.originals() else { return Ok(None) };
    let (manifests, archive) = (compacted::manifests(location, &patience)?, Store::open(location, &patience)?);
    let mut files = FilesSource::of(source, true, &patience)?;
    let is_file = files.as_mut().map(|files| files.list().map(|_| files.is_one_file())).transpose()? == Some(true);
    let last: (u64, Manifest) = if is_file { None } else { block_on(manifests.latest())? }.unwrap_or_default();
    let (maker, mut layers) = (
        Maker { plan, source: index, manifests: &manifests, budget: &budget, threads: means.workers },
        last.1.layers.clone(),
    );
    let stay = match (&source.medium, &mut files) {
        (_, Some(files)) => maker.of_files(files, &mut layers, report)?,
        (Medium::Kafka(topics), _) if !removes => maker.of_topics(topics, &archive, &mut layers, report)?,
        _ => {
            return Err(Error::refused(
                format!("the originals of `{}` are its topics' backup", source.name),
                "leave out --remove-originals, or choose other sources with --source",
            ));
        }
    };
    let mut compaction =
        Compaction { new_records: layers[stay..].iter().map(|layer| layer.records).sum(), ..Compaction::default() };
    if removes && let Some(path) = open_for_writing(location, &layers) {
        let hint =
            "whatever is still written to it would be lost: wait until it is closed, or leave out --remove-originals";
        return Err(Error::refused(format!("a process has {} open for writing", path.display()), hint));
    }
    let mut has_changed = stay < layers.len().max(last.1.layers.len());
    for (position, layer) in layers.iter_mut().enumerate().filter(|(_, layer)| removes && !layer.are_originals_removed)
    {
        // One that an earlier run has made may have come to harm since.
        if position < stay {
            layer.bucket_files().try_for_each(|file| maker.verify_file(file))?;
        }
        Arc::make_mut(layer).are_originals_removed = true;
        has_changed = true;
    }
    has_changed.then(|| switch(&manifests, last, layers.clone())).transpose()?;
    if layers.iter().any(|layer| layer.are_originals_removed) {
        block_on(
            manifests
                .store
                .replace(REMOVED, "The files of this folder have been compacted into this one, and removed.\n".into()),
        )?;
    }
    if let Some(files) = files.as_mut().filter(|_| removes) {
        files.list()?;
        let present: Vec<_> = layers
            .iter()
            .flat_map(|layer| &layer.files)
            .filter(|file| files.is_present(file))
            .map(|file| file.path.clone())
            .collect();
        compaction.removed_files = present.len();
        block_on(archive.delete_all(present))?;
    }
    Ok(Some(Compaction {
        source: source.name.clone(),
        location: manifests.store.location("").to_string(),
        layers: layers.len(),
        buckets: layers.iter().map(|layer| layer.buckets.len()).sum(),
        records: layers.iter().map(|layer| layer.records).sum(),
        bytes: layers.iter().flat_map(|layer| layer.bucket_files()).map(|file| file.bytes).sum(),
        ..compaction
    }))
}

/// Compacts the archives of the `chosen` sources, or of all. With `removes`, the originals are then deleted.
pub fn compact(
    plan: &Arc<Plan>,
    chosen: &[String],
    removes: bool,
    means: &Means,
    report: &dyn Fn(Progress),
) -> Result<Vec<Compaction>, Error> {
    let hint = "a source of files has one, and so has a topic with an `archive`";
    if let Some(name) = chosen
        .iter()
        .find(|name| !plan.sources.iter().any(|source| source.name == **name && source.originals().is_some()))
    {
        return Err(Error::refused(format!("there is no source `{name}` with an archive"), hint));
    }
    let sources =
        (0..plan.sources.len()).filter(|&index| chosen.is_empty() || chosen.contains(&plan.sources[index].name));
    for (index, own) in sources.clone().map(|index| (index, &plan.sources[index])) {
        let rivals =
            plan.sources.iter().enumerate().filter(|other| removes || sources.clone().any(|chosen| chosen == other.0));
        let mut rivals = rivals.filter(|other| other.0 != index).map(|other| other.1);
        let is_rival = |other: &&Source| {
            own.originals().is_some() && other.originals() == own.originals() && other.copies.order != own.copies.order
        };
        if let Some(other) = rivals.find(is_rival) {
            let message = format!(
                "`{}` and `{}` read one folder, with another aggregate_id, version, filter or format",
                own.name, other.name
            );
            return Err(Error::refused(message, "compact it for one of them with --source, and keep the originals"));
        }
    }
    let all = sources
        .filter_map(|index| compact_source(plan, index, removes, means, report).transpose())
        .collect::<Result<Vec<_>, _>>()?;
    if all.is_empty() { Err(Error::refused("no source has an archive to compact", hint)) } else { Ok(all) }
}

/// Checks every file of a source's compacted archive. Gives how many there are, and a sentence for each fault.
pub fn verify(plan: &Arc<Plan>, index: usize, means: &Means) -> Result<(u64, Vec<String>), Error> {
    let is_folder = |location: &&Location| !matches!(location, Location::Local(path) if path.is_file());
    let Some(location) = plan.sources[index].originals().filter(is_folder) else { return Ok((0, Vec::new())) };
    let (manifests, budget, mut faults) =
        (compacted::manifests(location, &Patience::default())?, means.budget(plan)?, Vec::new());
    let maker = Maker { plan, source: index, manifests: &manifests, budget: &budget, threads: means.workers };
    let mut note = |outcome: Result<(), Error>| match outcome {
        Err(Error::Record(RecordError::Damaged { location, cause, .. })) => {
            faults.push(format!("{location} is damaged: {cause}"));
            Ok(false)
        }
        other => other.map(|()| true),
    };
    let mut layers = Vec::new();
    note(
        block_on(manifests.latest::<Manifest>())
            .map(|last| layers = last.unwrap_or_default().1.layers)
            .map_err(Error::from),
    )?;
    for layer in &layers {
        let each = layer.bucket_files().map(|file| note(maker.verify_file(file)));
        if each.collect::<Result<Vec<_>, _>>()?.into_iter().all(|is_sound| is_sound) {
            note(maker.verify(layer))?;
        }
    }
    Ok((layers.iter().flat_map(|layer| layer.bucket_files()).count() as u64, faults))
}

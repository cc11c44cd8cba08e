//! Keeps the folders and topics that a pipeline writes apart from one another, and from those that it reads.

use crate::Plan;
use crate::document::{Entry, Section};
use crate::files::Location;
use crate::sink::Destination;
use crate::source::Medium;

pub(crate) fn keep_apart(root: &Section, plan: &Plan) {
    let destination =
        |entry: Entry| plan.sinks.iter().find(|sink| sink.name == entry.name).map(|sink| &sink.destination);
    let mut written: Vec<(Option<Entry>, String, &Location)> = Vec::new();
    written.extend(plan.checkpoints.iter().map(|location| (root.get("checkpoints"), "`checkpoints`".into(), location)));
    for (entry, source) in root.entries("sources").into_iter().zip(&plan.sources) {
        let name = format!("the archive of `{}`", source.name);
        written.extend(source.archive.as_ref().map(|archive| (entry.get("archive"), name, &archive.location)));
    }
    for entry in root.entries("sinks") {
        if let Some(Destination::Parquet(folder)) = destination(entry) {
            written.push((entry.get("url"), format!("the sink `{}`", entry.name), &folder.location));
        }
    }

    let mut topics = Vec::new();
    for source in &plan.sources {
        if let Medium::Kafka(read) = &source.medium {
            topics.extend(read.names.iter().map(|topic| (&read.connection.brokers, topic)));
        }
    }
    for entry in root.entries("sinks") {
        let Some(Destination::Kafka { connection, topics: own, .. }) = destination(entry) else { continue };
        for topic in own {
            if topics.contains(&(&connection.brokers, topic)) {
                entry.fail(
                    format!("a source or another sink uses the topic `{topic}`"),
                    "give each table a topic of its own",
                );
            }
            topics.push((&connection.brokers, topic));
        }
    }

    for (index, (entry, name, location)) in written.iter().enumerate() {
        let Some(entry) = entry else { continue };
        if let Some((_, other, _)) = written[..index].iter().find(|other| other.2 == *location) {
            entry.fail(format!("{other} writes to the same place"), "give each a folder of its own");
        }
        for source in &plan.sources {
            let Medium::Files(files) = &source.medium else { continue };
            let path = files.location.path_to(location);
            if path.is_some_and(|path| !path.split('/').any(|segment| segment.starts_with(['_', '.']))) {
                entry.fail(
                    format!("the source `{}` would read what {name} writes", source.name),
                    "put it outside the source's folder",
                );
            }
        }
    }
}

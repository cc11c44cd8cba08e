//! What the workers of a cluster tell the first process: how far they have folded, and their replies to its orders.

use std::sync::Arc;

use foldline_operators::Tick;
use foldline_operators::fold::Relay;
use foldline_operators::order::{Note, Reply};
use foldline_stores::block_on;
use timely::dataflow::Stream;
use timely::dataflow::channels::pact::Exchange;
use timely::dataflow::operators::Operator;

use crate::feed::Feed;

/// Entries go straight to the store, and only the names of their files to the first process.
pub(crate) fn relay(feed: &Arc<Feed>) -> Option<Relay> {
    let feed = feed.setup.team.is_some().then(|| feed.clone())?;
    Some(Box::new(move |reply| match (reply, &feed.setup.parts) {
        (Reply::Entries { are_findings, part }, Some(folder)) => {
            let file = block_on(folder.write(part)).map_err(|error| feed.close(Some(error.into())));
            Reply::Stored { are_findings, file: serde_json::to_string(&file.ok()).expect("it has only text keys") }
        }
        (reply, _) => reply,
    }))
}

pub(crate) fn deliver(notes: Stream<'_, Tick, Vec<Note>>, feed: &Arc<Feed>) {
    let feed = feed.clone();
    notes.sink(Exchange::new(|_| 0), "Post", move |(input, _)| {
        input.for_each(|_, notes: &mut Vec<Note>| notes.drain(..).for_each(|note| feed.take_note(note)));
    });
}

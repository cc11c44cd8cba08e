//! All tests, in one binary. Those that need real services are ignored unless asked for.

mod archive;
mod check;
mod checkpoints;
mod crashes;
mod expressions;
mod files;
mod generate;
mod json;
mod kafka_sink;
mod kafka_source;
mod live;
mod reconcile;
mod repairs;
mod rules;
mod sequencing;
mod services;
mod sink;
mod support;
mod text_files;
mod views;

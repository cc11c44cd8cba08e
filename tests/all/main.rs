//! All tests, in one binary. Those that need real services are ignored unless asked for.

mod check;
mod expressions;
mod files;
mod generate;
mod json;
mod reconcile;
mod rules;
mod sequencing;
mod services;
mod sink;
mod support;
mod text_files;
mod views;

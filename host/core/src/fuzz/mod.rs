//! Fuzzes the parsers of what callers and handlers send. Parsers that are private to a module are fuzzed there.

mod answers;
mod mutate;
mod requests;

pub(crate) use self::mutate::fuzz;

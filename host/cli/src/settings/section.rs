//! Declares settings once, for files, `HANDLER_*` variables and the reference.
//!
//! A field of a [`section!`] is an `Option` of a [`Value`], another section, or a `BTreeMap` of sections by name.

use std::collections::BTreeMap;
use std::path::Path;

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::value::Value;

pub(crate) type Toml<'a> = Spanned<DeValue<'a>>;

/// What is wrong in a file, and at which byte.
pub(crate) struct Problem {
    pub(super) offset: usize,
    pub(super) message: String,
    pub(super) hint: Option<String>,
}

impl Problem {
    pub(super) fn at<T>(place: &Spanned<T>, message: impl Into<String>) -> Self {
        Self { offset: place.span().start, message: message.into(), hint: None }
    }
}

/// One line of the reference.
pub(crate) struct Row {
    /// The dotted name, with `NAME` for a name of the user's choosing.
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) meaning: String,
}

/// Anything that can be a field of a section.
pub(crate) trait Setting: Default {
    fn read(&mut self, value: &Toml, folder: &Path) -> Result<(), Problem>;

    /// Reads the variable of this name, or for a section, those that extend the name.
    fn read_env(&mut self, variable: &str) -> Result<(), String>;

    /// Takes whatever `higher` sets.
    fn overlay(&mut self, higher: Self);

    fn describe(name: &str, meaning: &str, rows: &mut Vec<Row>);

    fn is_same(&self, other: &Self) -> bool;
}

/// A table with fixed keys. [`section!`] implements it, and a pair of sections shares one table.
pub(crate) trait Section: Default {
    fn keys() -> Vec<&'static str>;

    /// Gives nothing for a key that is not this section's.
    fn read_key(&mut self, key: &str, value: &Toml, folder: &Path) -> Option<Result<(), Problem>>;

    fn read_variables(&mut self, prefix: &str) -> Result<(), String>;

    fn overlay_keys(&mut self, higher: Self);

    fn describe_keys(prefix: &str, rows: &mut Vec<Row>);

    /// The keys whose values differ.
    fn changed_keys(&self, other: &Self) -> Vec<&'static str>;

    fn read_table(&mut self, table: &DeTable, folder: &Path) -> Result<(), Problem> {
        table.iter().try_for_each(|(key, value)| {
            let name = key.get_ref();
            let read = self.read_key(name, value, folder).ok_or_else(|| Problem {
                hint: Some(suggest(name, &Self::keys())),
                ..Problem::at(key, format!("unknown setting {name:?}"))
            })?;
            read.map_err(|problem| Problem { message: format!("{name}: {}", problem.message), ..problem })
        })
    }
}

fn suggest(unknown: &str, keys: &[&str]) -> String {
    let likeness = |key: &str| strsim::jaro(&unknown.to_lowercase(), key);
    match keys.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
        Some(key) if likeness(key) > 0.8 => format!("did you mean {key}?"),
        _ => format!("the settings here are {}", keys.join(", ")),
    }
}

fn table<'a>(value: &'a Toml) -> Result<&'a DeTable<'a>, Problem> {
    let found = value.get_ref();
    found.as_table().ok_or_else(|| Problem::at(value, format!("expected a table, not this {}", found.type_str())))
}

impl<T: Value + PartialEq> Setting for Option<T> {
    fn is_same(&self, other: &Self) -> bool {
        self == other
    }

    fn read(&mut self, value: &Toml, folder: &Path) -> Result<(), Problem> {
        T::from_toml(value, folder).map(|value| *self = Some(value))
    }

    fn read_env(&mut self, variable: &str) -> Result<(), String> {
        let Some(text) = std::env::var_os(variable).filter(|text| !text.is_empty()) else { return Ok(()) };
        let text = text.to_str().ok_or_else(|| format!("{variable} is not UTF-8"))?;
        T::parse(text, Path::new("")).map(|value| *self = Some(value)).map_err(|why| format!("{variable}: {why}"))
    }

    fn overlay(&mut self, higher: Self) {
        *self = higher.or(self.take());
    }

    fn describe(name: &str, meaning: &str, rows: &mut Vec<Row>) {
        rows.push(Row { name: name.into(), kind: T::kind(), meaning: meaning.trim().into() });
    }
}

impl<S: Section> Setting for BTreeMap<String, S> {
    fn is_same(&self, other: &Self) -> bool {
        self.keys().eq(other.keys()) && self.values().zip(other.values()).all(|(one, other)| one.is_same(other))
    }

    fn read(&mut self, value: &Toml, folder: &Path) -> Result<(), Problem> {
        let mut entries = table(value)?.iter();
        entries.try_for_each(|(name, value)| self.entry(name.get_ref().to_string()).or_default().read(value, folder))
    }

    /// Tables that the user names have no variables.
    fn read_env(&mut self, _: &str) -> Result<(), String> {
        Ok(())
    }

    fn overlay(&mut self, higher: Self) {
        higher.into_iter().for_each(|(name, section)| self.entry(name).or_default().overlay(section));
    }

    fn describe(name: &str, meaning: &str, rows: &mut Vec<Row>) {
        S::describe(&format!("{name}.NAME"), meaning, rows);
    }
}

impl<S: Section> Setting for S {
    fn is_same(&self, other: &Self) -> bool {
        self.changed_keys(other).is_empty()
    }

    fn read(&mut self, value: &Toml, folder: &Path) -> Result<(), Problem> {
        self.read_table(table(value)?, folder)
    }

    fn read_env(&mut self, variable: &str) -> Result<(), String> {
        self.read_variables(variable)
    }

    fn overlay(&mut self, higher: Self) {
        self.overlay_keys(higher);
    }

    fn describe(name: &str, meaning: &str, rows: &mut Vec<Row>) {
        rows.push(Row { name: name.into(), kind: "table".into(), meaning: meaning.trim().into() });
        S::describe_keys(&format!("{name}."), rows);
    }
}

impl<A: Section, B: Section> Section for (A, B) {
    fn keys() -> Vec<&'static str> {
        [A::keys(), B::keys()].concat()
    }

    fn changed_keys(&self, other: &Self) -> Vec<&'static str> {
        [self.0.changed_keys(&other.0), self.1.changed_keys(&other.1)].concat()
    }

    fn read_key(&mut self, key: &str, value: &Toml, folder: &Path) -> Option<Result<(), Problem>> {
        self.0.read_key(key, value, folder).or_else(|| self.1.read_key(key, value, folder))
    }

    fn read_variables(&mut self, prefix: &str) -> Result<(), String> {
        self.0.read_variables(prefix).and_then(|()| self.1.read_variables(prefix))
    }

    fn overlay_keys(&mut self, higher: Self) {
        self.0.overlay_keys(higher.0);
        self.1.overlay_keys(higher.1);
    }

    fn describe_keys(prefix: &str, rows: &mut Vec<Row>) {
        A::describe_keys(prefix, rows);
        B::describe_keys(prefix, rows);
    }
}

/// Declares a struct whose fields are settings. Their doc comments are the reference, so give the defaults there.
macro_rules! section {
    ($(#[$meta:meta])* struct $name:ident { $($(#[doc = $doc:literal])+ $key:ident: $type:ty,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Default)]
        pub(crate) struct $name { $($(#[doc = $doc])+ pub(crate) $key: $type,)+ }

        const _: () = {
            use $crate::settings::section::{Problem, Row, Section, Setting, Toml};

            impl Section for $name {
                fn keys() -> Vec<&'static str> {
                    vec![$(stringify!($key)),+]
                }

                fn changed_keys(&self, other: &Self) -> Vec<&'static str> {
                    [$((!self.$key.is_same(&other.$key)).then_some(stringify!($key))),+].into_iter().flatten().collect()
                }

                fn read_key(&mut self, key: &str, value: &Toml, folder: &std::path::Path) -> Option<Result<(), Problem>> {
                    match key {
                        $(stringify!($key) => Some(Setting::read(&mut self.$key, value, folder)),)+
                        _ => None,
                    }
                }

                fn read_variables(&mut self, prefix: &str) -> Result<(), String> {
                    $(self.$key.read_env(&format!("{prefix}_{}", stringify!($key).to_ascii_uppercase()))?;)+
                    Ok(())
                }

                fn overlay_keys(&mut self, higher: Self) {
                    $(self.$key.overlay(higher.$key);)+
                }

                fn describe_keys(prefix: &str, rows: &mut Vec<Row>) {
                    $(<$type>::describe(&format!("{prefix}{}", stringify!($key)), concat!($($doc),+), rows);)+
                }
            }
        };
    };
}

pub(crate) use section;

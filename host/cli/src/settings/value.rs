//! The kinds of value that a setting can have. Each has one spelling in files, variables and flags.

use std::num::{NonZeroU32, NonZeroUsize};
use std::path::{Path, PathBuf};
use std::time::Duration;

use handler_host::{Error, NetGrant, Protection, Proxy, Runtime, SandboxMode, Style};
use toml::de::DeValue;

use super::section::{Problem, Toml};

/// A setting's value.
pub(crate) trait Value: Sized {
    /// What the reference calls this kind of value.
    fn kind() -> String;

    /// Parses the text. A relative path starts at `folder`, that of the settings file.
    fn parse(text: &str, folder: &Path) -> Result<Self, String>;

    fn from_toml(value: &Toml, folder: &Path) -> Result<Self, Problem> {
        Self::parse(&scalar(value, &Self::kind())?, folder).map_err(|why| Problem::at(value, why))
    }

    /// Reads one entry of a table that stands for a list of these values, if there is such a form.
    fn from_entry(_key: &str, value: &Toml) -> Result<Self, Problem> {
        Err(Problem::at(value, "expected a list, not a table"))
    }
}

fn scalar(value: &Toml, kind: &str) -> Result<String, Problem> {
    match value.get_ref() {
        DeValue::String(text) => Ok(text.to_string()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        DeValue::Float(number) => Ok(number.as_str().to_owned()),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map(|number| number.to_string())
            .map_err(|why| Problem::at(value, why.to_string())),
        other => Err(Problem::at(value, format!("expected {kind}, not this {}", other.type_str()))),
    }
}

/// A parser for clap, so that a flag takes what its setting takes.
pub(crate) fn flag<T: Value>(text: &str) -> Result<T, String> {
    T::parse(text, Path::new(""))
}

macro_rules! parsed_values {
    ($($type:ty: $kind:literal, $explain:expr;)+) => {$(
        impl Value for $type {
            fn kind() -> String {
                $kind.into()
            }

            fn parse(text: &str, _: &Path) -> Result<Self, String> {
                text.trim().parse().map_err(|why| $explain(text, why))
            }
        }
    )+};
}

fn whole_number(text: &str, why: std::num::ParseIntError) -> String {
    format!("{text:?} is not a whole number in range: {why}")
}

fn library_error(_: &str, error: Error) -> String {
    crate::hints::of(&error).map_or_else(|| error.to_string(), |hint| format!("{error}; {hint}"))
}

parsed_values! {
    u16: "number", whole_number;
    u32: "number", whole_number;
    u64: "number", whole_number;
    usize: "number", whole_number;
    NonZeroU32: "number", whole_number;
    NonZeroUsize: "number", whole_number;
    Runtime: "name", library_error;
    SandboxMode: "name", library_error;
    Style: "name", library_error;
    Protection: "name", library_error;
    NetGrant: "host", library_error;
    Proxy: "URL", library_error;
}

impl Value for String {
    fn kind() -> String {
        "text".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        Ok(text.into())
    }
}

impl Value for bool {
    fn kind() -> String {
        "true or false".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "1" | "yes" | "on" => Ok(true),
            "false" | "0" | "no" | "off" => Ok(false),
            _ => Err(format!("expected true or false, not {text:?}")),
        }
    }
}

impl Value for Duration {
    fn kind() -> String {
        "time".into()
    }

    /// A bare number is seconds.
    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        const TEN_YEARS: Duration = Duration::from_secs(10 * 365 * 24 * 3600);
        let time = match text.trim().parse() {
            Ok(seconds) => Self::try_from_secs_f64(seconds).ok(),
            Err(_) => humantime::parse_duration(text.trim()).ok(),
        };
        match time {
            Some(time) if !time.is_zero() && time <= TEN_YEARS => Ok(time),
            Some(_) => Err(format!("a time is above 0 and at most 10 years, and {text:?} is not")),
            None => Err(format!("expected a time such as 500ms, 1.5s or 2m, not {text:?}")),
        }
    }
}

/// A time that may be zero.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Pause(pub(crate) Duration);

impl Value for Pause {
    fn kind() -> String {
        Duration::kind()
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        let is_zero = humantime::parse_duration(text.trim()).is_ok_and(|time| time.is_zero());
        if is_zero { Ok(Self(Duration::ZERO)) } else { Duration::parse(text, folder).map(Self) }
    }
}

/// A number of bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Size(pub(crate) u64);

impl Value for Size {
    fn kind() -> String {
        "size".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        match text.trim().parse() {
            Ok(bytesize::ByteSize(bytes)) if bytes <= 1 << 60 => Ok(Self(bytes)),
            _ => Err(format!("expected a size such as 4096, 10KB or 256MiB, not {text:?}")),
        }
    }
}

impl Value for PathBuf {
    fn kind() -> String {
        "path".into()
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        match Path::new(text).strip_prefix("~") {
            _ if text.is_empty() => Err("the path is empty".into()),
            Ok(rest) => Ok(std::env::home_dir().ok_or("`~` needs HOME, which is not set")?.join(rest)),
            Err(_) => Ok(folder.join(text)),
        }
    }
}

/// A path, or a bare name to find on `PATH`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Program(pub(crate) PathBuf);

impl Value for Program {
    fn kind() -> String {
        "program".into()
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        PathBuf::parse(text, if text.contains('/') { folder } else { Path::new("") }).map(Self)
    }
}

/// `NAME=VALUE`, or a `NAME` whose value is this process's.
#[derive(Clone, PartialEq)]
pub(crate) struct Variable {
    pub(super) name: String,
    pub(super) value: Option<String>,
}

impl Value for Variable {
    fn kind() -> String {
        "NAME[=VALUE]".into()
    }

    fn parse(text: &str, _: &Path) -> Result<Self, String> {
        let (name, value) = text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value.into())));
        if name.is_empty() { Err("the variable has no name".into()) } else { Ok(Self { name: name.into(), value }) }
    }

    fn from_entry(key: &str, value: &Toml) -> Result<Self, Problem> {
        Ok(Self { name: key.into(), value: Some(scalar(value, "text")?) })
    }
}

impl<T: Value> Value for Vec<T> {
    fn kind() -> String {
        format!("list of {}", T::kind())
    }

    fn parse(text: &str, folder: &Path) -> Result<Self, String> {
        text.split(',').map(str::trim).filter(|item| !item.is_empty()).map(|item| T::parse(item, folder)).collect()
    }

    fn from_toml(value: &Toml, folder: &Path) -> Result<Self, Problem> {
        match value.get_ref() {
            DeValue::Array(items) => items.iter().map(|item| T::from_toml(item, folder)).collect(),
            DeValue::Table(table) => table.iter().map(|(key, value)| T::from_entry(key.get_ref(), value)).collect(),
            _ => Ok(vec![T::from_toml(value, folder)?]),
        }
    }
}

#[cfg(test)]
mod tests;

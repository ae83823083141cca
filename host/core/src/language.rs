//! The languages that a handler can be written in.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use serde::Serialize;

use crate::Error;

/// The language of a handler's source.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Language {
    /// Python 3.9 or later.
    Python,
    /// JavaScript, on Node 18 or later, or on QuickJS under WASI.
    Node,
    /// A WebAssembly plugin or WASI command.
    Wasm,
}

impl Language {
    /// The canonical name: `python`, `node` or `wasm`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Python => "python",
            Self::Node => "node",
            Self::Wasm => "wasm",
        }
    }

    /// The language that a file's extension stands for.
    #[doc(hidden)]
    pub fn from_path(path: &Path) -> Option<Self> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "py" => Some(Self::Python),
            "js" | "mjs" | "cjs" => Some(Self::Node),
            "wasm" => Some(Self::Wasm),
            _ => None,
        }
    }

    pub(crate) fn default_filename(self) -> &'static str {
        match self {
            Self::Python => "handler.py",
            Self::Node => "handler.js",
            Self::Wasm => "handler.wasm",
        }
    }
}

impl FromStr for Language {
    type Err = Error;

    /// Accepts the canonical names and `python3`, `py`, `js`, `javascript` and `nodejs`, in any letter case.
    fn from_str(name: &str) -> Result<Self, Error> {
        match name.to_ascii_lowercase().as_str() {
            "python" | "python3" | "py" => Ok(Self::Python),
            "node" | "nodejs" | "js" | "javascript" => Ok(Self::Node),
            "wasm" => Ok(Self::Wasm),
            _ => Err(Error::invalid_request(format!("unknown language {name:?}"))
                .with_hint("the languages are python, node and wasm")),
        }
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}

//! A call's place in a distributed trace, as <https://www.w3.org/TR/trace-context/> writes it.

use std::str::FromStr;

use crate::Error;

const SAMPLED: u8 = 1;
const RANDOM_ID: u8 = 2;
/// What the standard asks every system to pass on.
const MAX_STATE_BYTES: usize = 512;
const MAX_STATE_MEMBERS: usize = 32;

/// A W3C `traceparent`, and the `tracestate` that goes with it.
///
/// ```
/// let trace: handler_host::TraceContext = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01".parse()?;
/// assert!(trace.is_sampled());
/// # Ok::<(), handler_host::Error>(())
/// ```
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct TraceContext {
    trace_id: u128,
    span_id: u64,
    flags: u8,
    state: String,
}

impl TraceContext {
    /// A new span that is sampled: beneath `parent`, or else as the first of a new trace.
    pub fn new_span(parent: Option<&Self>) -> Self {
        let span_id = u64::from_ne_bytes(handler_sandbox::random_bytes()).max(1);
        match parent {
            Some(parent) => Self { span_id, flags: parent.flags | SAMPLED, ..parent.clone() },
            None => {
                let trace_id = u128::from_ne_bytes(handler_sandbox::random_bytes()).max(1);
                Self { trace_id, span_id, flags: SAMPLED, state: String::new() }
            }
        }
    }

    /// Sets the `tracestate`. Its members past the first 512 bytes are dropped.
    pub fn with_tracestate(&self, text: &str) -> Result<Self, Error> {
        let members = text.split(',').map(|member| member.trim_matches([' ', '\t'])).filter(|it| !it.is_empty());
        let (mut state, mut is_full) = (String::new(), false);
        for (place, member) in members.enumerate() {
            if place == MAX_STATE_MEMBERS || !is_member(member) {
                return Err(Error::invalid_request("the tracestate is not a list of up to 32 `key=value` members"));
            }
            let comma = if place == 0 { "" } else { "," };
            is_full |= state.len() + comma.len() + member.len() > MAX_STATE_BYTES;
            if !is_full {
                state.extend([comma, member]);
            }
        }
        Ok(Self { state, ..*self })
    }

    /// The id of the whole trace.
    pub fn trace_id(&self) -> u128 {
        self.trace_id
    }

    /// The id of the span that further work lies beneath.
    pub fn span_id(&self) -> u64 {
        self.span_id
    }

    /// Whether that span may have been recorded.
    pub fn is_sampled(&self) -> bool {
        self.flags & SAMPLED != 0
    }

    /// The value of a `traceparent` header.
    pub fn traceparent(&self) -> String {
        format!("00-{:032x}-{:016x}-{:02x}", self.trace_id, self.span_id, self.flags)
    }

    /// The value of a `tracestate` header, if there is one.
    pub fn tracestate(&self) -> Option<&str> {
        Some(self.state.as_str()).filter(|state| !state.is_empty())
    }

    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split('-');
        let mut number = |digits: usize| {
            let is_hex = |part: &&str| part.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
            u128::from_str_radix(parts.next().filter(|part| part.len() == digits).filter(is_hex)?, 16).ok()
        };
        let (version, trace_id, span_id, flags) = (number(2)?, number(32)?, number(16)? as u64, number(2)? as u8);
        // A later version may add parts and flags, which we must not pass on as our own version's.
        let is_valid = version != 0xff && (version > 0 || parts.next().is_none()) && trace_id != 0 && span_id != 0;
        is_valid.then(|| Self { trace_id, span_id, flags: flags & (SAMPLED | RANDOM_ID), state: String::new() })
    }
}

impl FromStr for TraceContext {
    type Err = Error;

    /// Reads a `traceparent`.
    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text).ok_or_else(|| {
            Error::invalid_request("the traceparent is not valid")
                .with_hint("write it as in 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01")
        })
    }
}

fn is_member(member: &str) -> bool {
    let Some((key, value)) = member.split_once('=') else { return false };
    let is_key = key.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' | b'*' | b'/' | b'@'));
    let is_value = value.bytes().all(|byte| matches!(byte, b' '..=b'~') && byte != b'=');
    is_key && is_value && [key, value].iter().all(|part| (1..=256).contains(&part.len()))
}

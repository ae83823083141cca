//! Checks a Signature Version 4 by signing the same request with the token as the secret key.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use axum::http::request::Parts;
use axum::http::{HeaderMap, header};
use handler_host::Error;
use subtle::ConstantTimeEq;

use crate::Token;
use crate::guard::unauthorized;

/// How far a signature's time may be from ours, and so how long a captured request can be replayed.
const SKEW: Duration = Duration::from_secs(5 * 60);

const SCHEME: &str = "AWS4-HMAC-SHA256 ";

/// Whether a request claims a signature, right or wrong.
pub(crate) fn is_signed(headers: &HeaderMap) -> bool {
    headers.get(header::AUTHORIZATION).is_some_and(|value| value.as_bytes().starts_with(SCHEME.as_bytes()))
}

/// The access key id of a signed request, by which a tenant names itself.
pub(crate) fn key_id(headers: &HeaderMap) -> Option<&str> {
    let fields = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(SCHEME)?;
    fields.split(',').find_map(|field| field.trim().strip_prefix("Credential="))?.split('/').next()
}

/// What a request's headers say about its signature.
pub(super) struct Claim {
    region: String,
    /// Not always `lambda`: a client may guess it from the host name, and leave it empty.
    service: String,
    signed_headers: Vec<String>,
    signature: String,
    time: SystemTime,
}

impl Claim {
    /// Refuses all that can be refused before the body is read.
    pub(super) fn from_headers(headers: &HeaderMap) -> Result<Self, Error> {
        let claim = Self::parse(headers).ok_or_else(|| {
            unauthorized("the request has neither the token nor a well-formed Signature Version 4")
                .with_hint("sign with the server's token as the secret access key")
        })?;
        let skew = claim.time.elapsed().unwrap_or_else(|ahead| ahead.duration());
        if skew > SKEW {
            let (skew, most) = (skew.as_secs(), SKEW.as_secs());
            return Err(unauthorized(format!("Signature expired: its time is {skew} s from ours, past {most} s"))
                .with_hint("check the clocks of the client and the server"));
        }
        Ok(claim)
    }

    fn parse(headers: &HeaderMap) -> Option<Self> {
        let fields = headers.get(header::AUTHORIZATION)?.to_str().ok()?.strip_prefix(SCHEME)?;
        let field = |name| fields.split(',').find_map(|field| field.trim().strip_prefix(name));
        let scope: Vec<_> = field("Credential=")?.rsplitn(5, '/').collect();
        let ["aws4_request", service, region, _date, _key_id] = scope[..] else { return None };
        let signed_headers: Vec<_> = field("SignedHeaders=")?.split(';').map(str::to_ascii_lowercase).collect();
        // In order and without repeats, or one header could be hashed thousands of times.
        let is_canonical = signed_headers.is_sorted_by(|one, next| one < next);
        (is_canonical && signed_headers.iter().any(|name| name == "host")).then_some(Self {
            region: region.into(),
            service: service.into(),
            signed_headers,
            signature: field("Signature=")?.into(),
            time: parse_time(headers.get("x-amz-date")?.to_str().ok()?)?,
        })
    }

    /// The hash is always that of the body as it arrived, whatever `X-Amz-Content-Sha256` says.
    pub(super) fn verify(&self, head: &Parts, body: &[u8], token: &Token) -> Result<(), Error> {
        match self.expected(head, body, token) {
            Some(expected) if expected.as_bytes().ct_eq(self.signature.as_bytes()).into() => Ok(()),
            _ => Err(unauthorized("the signature does not match the request").with_hint(
                "sign with the server's token as the secret access key, and a tenant's name as the access key id; \
                     a proxy must keep the Host header",
            )),
        }
    }

    fn expected(&self, head: &Parts, body: &[u8], token: &Token) -> Option<String> {
        let mut headers = Vec::new();
        for name in &self.signed_headers {
            head.headers.get(name)?;
            for value in head.headers.get_all(name) {
                headers.push((name.as_str(), std::str::from_utf8(value.as_bytes()).ok()?));
            }
        }
        let mut settings = SigningSettings::default();
        // The client chose which headers to sign.
        settings.excluded_headers = None;
        let identity = Credentials::new("any", token.expose(), None, None, "handler").into();
        let params = SigningParams::builder().identity(&identity).region(&self.region).name(&self.service);
        let params = params.time(self.time).settings(settings).build().ok()?.into();
        let uri = format!("http://handler{}", head.uri.path_and_query()?);
        let request = SignableRequest::new(head.method.as_str(), uri, headers.into_iter(), SignableBody::Bytes(body));
        Some(sign(request.ok()?, &params).ok()?.into_parts().1)
    }
}

/// Parses a time such as `20260131T235959Z`.
fn parse_time(text: &str) -> Option<SystemTime> {
    if text.len() != 16 || !text.is_ascii() {
        return None;
    }
    let (year, month, day_and_hour) = (&text[..4], &text[4..6], &text[6..11]);
    humantime::parse_rfc3339(&format!("{year}-{month}-{day_and_hour}:{}:{}", &text[11..13], &text[13..])).ok()
}

#[cfg(test)]
mod tests;

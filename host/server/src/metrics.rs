//! Prometheus metrics. No label takes a value that a caller chose.

use std::time::Duration;

use axum::http::StatusCode;
use handler_host::{Language, Load, RunningCall, Start};
use prometheus_client::encoding::{EncodeLabelSet, LabelSetEncoder};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::{Registry, Unit};

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Ended {
    api: &'static str,
    language: &'static str,
    outcome: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Timed {
    api: &'static str,
    language: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Started {
    language: &'static str,
    start: &'static str,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct Refused {
    api: &'static str,
    status: u16,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, EncodeLabelSet)]
struct InFlight {
    state: &'static str,
}

/// Labels with the tenant's name after them, where there is one. The operator chooses those names.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct OfTenant<L>(L, Option<String>);

impl<L> OfTenant<L> {
    fn new(tenant: Option<&str>, labels: L) -> Self {
        Self(labels, tenant.map(Into::into))
    }
}

impl<L: EncodeLabelSet> EncodeLabelSet for OfTenant<L> {
    fn encode(&self, encoder: &mut LabelSetEncoder) -> std::fmt::Result {
        self.0.encode(encoder)?;
        self.1.as_deref().map_or(Ok(()), |tenant| [("tenant", tenant)].encode(encoder))
    }
}

pub(crate) struct Metrics {
    calls: Family<OfTenant<Ended>, Counter>,
    durations: Family<OfTenant<Timed>, Histogram>,
    starts: Family<OfTenant<Started>, Counter>,
    refusals: Family<OfTenant<Refused>, Counter>,
    pub(crate) connections: Gauge,
    pub(crate) sandboxes: Gauge,
}

impl Metrics {
    pub(crate) fn new() -> Self {
        Self {
            calls: Family::default(),
            // From half a millisecond to over four minutes.
            durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.0005, 2.0, 20))),
            starts: Family::default(),
            refusals: Family::default(),
            connections: Gauge::default(),
            sandboxes: Gauge::default(),
        }
    }

    pub(crate) fn count_call(
        &self,
        tenant: Option<&str>,
        api: &'static str,
        language: Language,
        outcome: &'static str,
        took: Duration,
    ) {
        let language = language.as_str();
        self.calls.get_or_create(&OfTenant::new(tenant, Ended { api, language, outcome })).inc();
        self.durations.get_or_create(&OfTenant::new(tenant, Timed { api, language })).observe(took.as_secs_f64());
    }

    pub(crate) fn count_start(&self, tenant: Option<&str>, language: Language, start: Start) {
        let labels = Started { language: language.as_str(), start: start.as_str() };
        self.starts.get_or_create(&OfTenant::new(tenant, labels)).inc();
    }

    pub(crate) fn count_refusal(&self, tenant: Option<&str>, api: &'static str, status: StatusCode) {
        self.refusals.get_or_create(&OfTenant::new(tenant, Refused { api, status: status.as_u16() })).inc();
    }

    pub(crate) fn encode(&self, load: Load, calls: &[RunningCall]) -> Result<String, std::fmt::Error> {
        let mut registry = Registry::with_prefix("handler");
        registry.register("calls", "Calls that have ended", self.calls.clone());
        let help = "The time of a call, queueing included";
        registry.register_with_unit("call_duration", help, Unit::Seconds, self.durations.clone());
        registry.register("call_starts", "How calls came by their interpreters", self.starts.clone());
        registry.register("refused_requests", "Requests that never became a call", self.refusals.clone());
        registry.register("connections", "Open connections", self.connections.clone());
        registry.register("e2b_sandboxes", "Sandboxes of E2B's API that are alive", self.sandboxes.clone());
        let in_flight = Family::<_, Gauge>::default();
        for call in calls {
            let state = if call.queued { "queued" } else { "running" };
            in_flight.get_or_create(&OfTenant::new(call.tenant.as_deref(), InFlight { state })).inc();
        }
        registry.register("calls_in_flight", "Calls that run or wait, by tenant", in_flight);
        for (name, help, value) in [
            ("slots", "How many calls may run at once", load.slots),
            ("running_calls", "Calls that run", load.running),
            ("queued_calls", "Calls that wait for a slot", load.queued),
            ("pools", "Warm sandboxes", load.pools),
            ("warm_parents", "Processes that fork those of calls", load.warm_parents),
            ("spare_processes", "Fresh processes that wait for a call", load.spare_processes),
            ("reusable_processes", "Processes that wait for their reuse key", load.reusable_processes),
        ] {
            registry.register(name, help, ConstGauge::new(value as i64));
        }
        let mut text = String::new();
        prometheus_client::encoding::text::encode(&mut text, &registry)?;
        Ok(text)
    }
}

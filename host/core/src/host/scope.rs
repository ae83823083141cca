//! Handles on one host that act for different parties.

use std::sync::Arc;

use crate::runtime::job::Job;
use crate::{Host, Places, Policy, Request, Tenant};

/// What differs between the handles of one host.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) tenant: Option<Tenant>,
    pub(super) policy: Arc<Policy>,
    pub(super) places: Places,
}

impl Host {
    /// A handle on the same host that acts for a tenant.
    ///
    /// Its ids, reused processes and data folder are its own, and it lists and cancels only the tenant's work. Waiting
    /// calls are taken in turn among tenants. What its requests may ask for is still up to a [`crate::Ceiling`].
    #[must_use]
    pub fn for_tenant(&self, tenant: Tenant) -> Self {
        let mut places = self.0.settings.places.clone();
        places.data = places.data.map(|data| data.join("tenants").join(&*tenant.name));
        let tenant = Some(self.0.admission.enrol(tenant));
        Self(self.0.clone(), Arc::new(Scope { tenant, policy: self.1.policy.clone(), places }))
    }

    /// A handle on the same host, with another policy for the requests that bring none.
    #[must_use]
    pub fn with_policy(&self, policy: Policy) -> Self {
        Self(self.0.clone(), Arc::new(Scope { policy: Arc::new(policy), ..Scope::clone(&self.1) }))
    }

    /// The name of the tenant that this handle acts for.
    pub fn tenant(&self) -> Option<&str> {
        self.1.tenant.as_ref().map(|tenant| &*tenant.name)
    }

    /// Denies all further work through this tenant's handle and its earlier ones, and their work that still waits for a
    /// slot. What is running goes on. It does nothing to a handle that has no tenant.
    pub fn revoke(&self) {
        if let Some(tenant) = &self.1.tenant {
            self.0.admission.revoke(tenant);
        }
    }

    /// Changes what [`crate::HostBuilder::refuse_execution`] set, for every handle. What is running goes on.
    pub fn set_refusal(&self, reason: Option<String>) {
        self.0.settings.refusal.set(reason);
    }

    pub(super) fn job(&self, mut request: Request, streamed: bool) -> Job {
        request.policy.get_or_insert_with(|| self.1.policy.clone());
        let tenant = self.1.tenant.as_ref().map(|tenant| tenant.name.clone());
        Job { tenant, ..Job::new(&self.0.settings, request, streamed) }
    }
}

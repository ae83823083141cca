//! The one way in, for calls, scripts, cells and sessions: it applies the caller's ceiling, bounds how many run and wait, takes
//! tenants in turn, and knows each piece of work by its tenant and id.

mod register;
mod tenant;

use std::sync::{Arc, Mutex};
use std::time::Instant;

use serde::Serialize;
use tokio::sync::{Notify, oneshot};
use tokio_util::sync::CancellationToken;

use self::register::{Entry, Owner, Register, Waiter};
pub use self::tenant::Tenant;
use crate::settings::Settings;
use crate::{Ceiling, Error, Language, Runtime, lock};

/// What holds a slot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkKind {
    /// A call of a handler.
    Call,
    /// A script in a workspace.
    Script,
    /// A cell in a session or a sandbox.
    Cell,
}

/// A call or a script that asks for a slot.
pub(crate) struct Work<'a> {
    pub(crate) kind: WorkKind,
    pub(crate) tenant: Option<&'a Tenant>,
    pub(crate) id: &'a str,
    pub(crate) handler: Option<&'a str>,
    pub(crate) language: Language,
    pub(crate) runtime: Runtime,
    /// What its caller may ask for. None for the operator.
    pub(crate) ceiling: Option<&'a Ceiling>,
    pub(crate) cancel: &'a CancellationToken,
}

/// A call or a script in flight.
#[derive(Debug, Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct RunningCall {
    /// The call's id.
    pub id: String,
    /// Its tenant, if it has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// Whether it is a call, a script or a cell.
    pub kind: WorkKind,
    /// The handler's name, if it has one.
    pub handler: Option<String>,
    /// The language of its source.
    pub language: Language,
    /// Where it runs.
    pub runtime: Runtime,
    /// Whether it still waits for a slot.
    pub queued: bool,
    /// The time since it was admitted.
    pub elapsed_ms: u64,
}

/// How busy a host is.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Load {
    /// How many calls may run at once.
    pub slots: usize,
    /// Calls that run.
    pub running: usize,
    /// Calls that wait for a slot.
    pub queued: usize,
    /// Warm sandboxes: one for each interpreter and set of grants in recent use.
    pub pools: usize,
    /// Processes that hold modules, and fork those of calls.
    pub warm_parents: usize,
    /// Fresh processes that wait for a call.
    pub spare_processes: usize,
    /// Processes that wait for a further call with their `reuse` key.
    pub reusable_processes: usize,
}

pub(crate) struct Admission {
    register: Mutex<Register>,
    concurrency: usize,
    settings: Arc<Settings>,
    emptied: Notify,
}

/// A call's place, in the queue or in a slot. Dropping it frees the place and the id.
pub(crate) struct Ticket {
    admission: Arc<Admission>,
    tenant: Option<Tenant>,
    id: String,
    /// Its place among its tenant's waiters, once it has asked for a slot.
    place: Option<u64>,
}

fn owner(tenant: Option<&Tenant>) -> Owner {
    tenant.map(|tenant| tenant.name.clone())
}

fn revoked() -> Error {
    Error::denied("the caller's access was revoked")
}

fn check_tenant(register: &mut Register, tenant: Option<&Tenant>) -> Result<(), Error> {
    match tenant {
        Some(Tenant { serial, .. }) if *serial <= register.group(&owner(tenant)).revoked => Err(revoked()),
        _ => Ok(()),
    }
}

impl Admission {
    /// `concurrency` is its number of slots.
    pub(crate) fn new(settings: Arc<Settings>, concurrency: usize) -> Arc<Self> {
        let register = Mutex::new(Register::with_slots(concurrency));
        Arc::new(Self { register, concurrency, settings, emptied: Notify::new() })
    }

    /// The tenant as a new handle has it.
    pub(crate) fn enrol(&self, tenant: Tenant) -> Tenant {
        Tenant { serial: lock(&self.register).next_number(), ..tenant }
    }

    /// Refuses all work from this handle and its tenant's earlier ones, but for what already has a slot.
    pub(crate) fn revoke(&self, tenant: &Tenant) {
        let mut register = lock(&self.register);
        let group = register.group(&owner(Some(tenant)));
        group.revoked = group.revoked.max(tenant.serial);
        group.waiting.retain(|_, waiter| waiter.serial > tenant.serial);
    }

    /// Fails if the settings refuse all execution, or the tenant's handle is revoked.
    pub(crate) fn check_caller(&self, tenant: Option<&Tenant>) -> Result<(), Error> {
        self.settings.check_execution()?;
        tenant.map_or(Ok(()), |tenant| check_tenant(&mut lock(&self.register), Some(tenant)))
    }

    /// Fails if the settings, or the caller's ceiling, refuse work of this kind in this runtime.
    pub(crate) fn check(&self, kind: WorkKind, runtime: Runtime, ceiling: Option<&Ceiling>) -> Result<(), Error> {
        self.settings.check_execution()?;
        let Some(ceiling) = ceiling else { return Ok(()) };
        match (kind, ceiling.check_runtime(runtime)) {
            (WorkKind::Script, _) if !ceiling.allow_scripts => Err(Error::denied("this caller may not run scripts")),
            (WorkKind::Script, Err(error)) => Err(Error::denied(format!("{}, which scripts need", error.message))),
            (WorkKind::Cell, checked) => ceiling.check_sessions().and(checked),
            (_, checked) => checked,
        }
    }

    /// Fails if no session may start here for this caller. A session lives too long to hold a slot, so it has its own
    /// `limit`, of which `live` are taken.
    pub(crate) fn admit_session(
        &self,
        tenant: Option<&Tenant>,
        ceiling: Option<&Ceiling>,
        live: usize,
        limit: usize,
    ) -> Result<(), Error> {
        self.check_caller(tenant)?;
        ceiling.map_or(Ok(()), Ceiling::check_sessions)?;
        if limit == 0 || ceiling.is_some_and(|ceiling| ceiling.check_runtime(Runtime::Process).is_err()) {
            return Err(Error::denied("the settings allow no sessions"));
        }
        if lock(&self.register).closed {
            return Err(Error::unavailable("the host is shutting down"));
        }
        if live >= limit {
            let message = format!("the limit of {limit} live sessions is reached");
            return Err(Error::overloaded(message).with_hint("stop one that is no longer needed"));
        }
        Ok(())
    }

    /// Gives work a place in the queue, or says why it cannot have one.
    pub(crate) fn admit(self: &Arc<Self>, work: Work) -> Result<Ticket, Error> {
        let Work { kind, tenant, id, handler, language, runtime, ceiling, cancel } = work;
        self.check(kind, runtime, ceiling)?;
        let (mut register, owner) = (lock(&self.register), owner(tenant));
        if register.closed {
            return Err(Error::unavailable("the host is shutting down"));
        }
        check_tenant(&mut register, tenant)?;
        if register.group(&owner).calls.contains_key(id) {
            return Err(Error::invalid_request(format!("the id {id:?} is in use by a call in flight")));
        }
        self.make_room(&mut register, tenant)?;
        let (handler, name) = (handler.map(str::to_owned), owner.as_deref().map(str::to_owned));
        let call =
            RunningCall { id: id.into(), tenant: name, kind, handler, language, runtime, queued: true, elapsed_ms: 0 };
        register.insert(&owner, Entry { call, admitted: Instant::now(), cancel: cancel.clone() });
        Ok(Ticket { admission: self.clone(), tenant: tenant.cloned(), id: id.into(), place: None })
    }

    /// Applies the tenant's caps. A full queue still takes a tenant that has less than an equal share of it.
    fn make_room(&self, register: &mut Register, tenant: Option<&Tenant>) -> Result<(), Error> {
        let full = |message: String| Err(Error::overloaded(message).with_hint("retry shortly"));
        let (slots, queue) = (self.concurrency, self.settings.queue);
        let own_slots = tenant.and_then(|tenant| tenant.concurrency).unwrap_or(slots).min(slots);
        let own_queue = tenant.and_then(|tenant| tenant.queue).unwrap_or(queue);
        let (total, busy_groups, places) = (register.total, register.busy_groups, slots.saturating_add(queue));
        let group = register.group(&owner(tenant));
        group.concurrency = own_slots;
        let own = group.calls.len();
        if own >= own_slots.saturating_add(own_queue) {
            return full(format!("the queue is full: {own_slots} calls run and {own_queue} wait"));
        }
        if total >= places && own > 0 && own >= places / busy_groups {
            return full("the queue is full, and this caller has its share of it".into());
        }
        Ok(())
    }

    pub(crate) fn cancel(&self, tenant: Option<&Tenant>, id: &str) -> bool {
        lock(&self.register).group(&owner(tenant)).calls.get(id).map(|entry| entry.cancel.cancel()).is_some()
    }

    /// A tenant's calls in flight, or everyone's for the operator, oldest first.
    pub(crate) fn calls(&self, tenant: Option<&Tenant>) -> Vec<RunningCall> {
        let mut register = lock(&self.register);
        let mut entries = match tenant {
            Some(_) => Vec::from_iter(register.group(&owner(tenant)).calls.values()),
            None => Vec::from_iter(register.entries()),
        };
        entries.sort_by_key(|entry| entry.admitted);
        let elapsed_ms = |entry: &Entry| entry.admitted.elapsed().as_millis() as u64;
        entries.into_iter().map(|entry| RunningCall { elapsed_ms: elapsed_ms(entry), ..entry.call.clone() }).collect()
    }

    pub(crate) fn load(&self) -> Load {
        let register = lock(&self.register);
        let running = self.concurrency - register.free_slots;
        Load { slots: self.concurrency, running, queued: register.total - running, ..Load::default() }
    }

    /// Refuses further calls, cancels those in flight, and waits for them to end.
    pub(crate) async fn close(&self) {
        loop {
            let emptied = self.emptied.notified();
            {
                let mut register = lock(&self.register);
                register.closed = true;
                if register.total == 0 {
                    return;
                }
                register.entries().for_each(|entry| entry.cancel.cancel());
            }
            emptied.await;
        }
    }
}

impl Ticket {
    /// Whether it is a tenant's, which has other work in flight.
    pub(crate) fn has_busy_tenant(&self) -> bool {
        let tenant = self.tenant.as_ref();
        tenant.is_some() && lock(&self.admission.register).group(&owner(tenant)).calls.len() > 1
    }

    /// Fails if its caller may no longer run anything by then.
    pub(crate) async fn wait_for_slot(&mut self) -> Result<(), Error> {
        let (tenant, (wake, woken)) = (self.tenant.as_ref(), oneshot::channel());
        {
            let mut register = lock(&self.admission.register);
            check_tenant(&mut register, tenant)?;
            let waiter = Waiter { id: self.id.clone(), serial: tenant.map_or(0, |tenant| tenant.serial), wake };
            self.place = Some(register.wait(&owner(tenant), waiter));
        }
        woken.await.map_err(|_| revoked())?;
        self.admission.settings.check_execution()
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut register = lock(&self.admission.register);
        register.remove(&owner(self.tenant.as_ref()), &self.id, self.place);
        if register.closed && register.total == 0 {
            self.admission.emptied.notify_waiters();
        }
    }
}

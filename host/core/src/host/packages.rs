//! The host's methods for packages.

use std::sync::Arc;
use std::time::Duration;

use crate::launch::shortage::unless_starved;
use crate::packages::{Set, Wanted};
use crate::{Error, Host, PackageSet, Request, Runtime};

impl Host {
    /// Installs the packages that a request would use, without running it. Dropping the future kills the install.
    pub async fn install(&self, mut request: Request) -> Result<(), Error> {
        self.check_execution()?;
        let policy = request.policy.clone().unwrap_or_else(|| self.1.policy.clone());
        request.validate(&policy)?;
        request.build.get_or_insert(policy.build);
        self.parse_manifest(&request).await?;
        request.manifest = self.0.manifests.of(&request)?;
        self.check_manifests_interpreter(&request, &policy).await?;
        let set = self.packages_for(&request, request.runtime(&policy)).await?;
        for warning in set.iter().flat_map(|set| set.warnings()) {
            self.0.settings.report_progress(warning, false);
        }
        Ok(())
    }

    /// The sets of packages in the cache, most recently used first. It blocks.
    pub fn package_sets(&self) -> Result<Vec<PackageSet>, Error> {
        self.0.packages.list()
    }

    /// Removes the sets that nothing has used for this long, and gives them. Those in use stay. It blocks.
    pub fn prune_package_sets(&self, unused_for: Duration) -> Result<Vec<PackageSet>, Error> {
        self.0.packages.prune(unused_for)
    }

    /// The set for a request's source and packages, installed if need be.
    pub(super) async fn packages_for(&self, request: &Request, runtime: Runtime) -> Result<Option<Arc<Set>>, Error> {
        match Wanted::by(request, runtime, &self.0.settings)? {
            Some(wanted) => self.provide(wanted, request).await.map(Some),
            None => Ok(None),
        }
    }

    /// An install has a time limit of its own, but the search for its interpreter has the request's.
    pub(super) async fn provide(&self, wanted: Wanted, request: &Request) -> Result<Arc<Set>, Error> {
        let limit = request.policy.as_deref().unwrap_or(self.policy()).limits.timeout;
        let provide = self.0.launcher.unless_probe_hangs(request.language, limit, self.0.packages.provide(wanted));
        unless_starved(provide).await?
    }
}

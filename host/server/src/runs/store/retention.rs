//! Keeps the history within its age and size. A run that has not ended is never removed.

use rusqlite::{Connection, OptionalExtension, Result};

use super::tables;
use crate::runs::History;
use crate::runs::record::now;

/// How much one step removes, as new runs wait for it.
const MOST_RECORDS: usize = 1000;
const MOST_FREED_PAGES: i64 = 2048;

/// Does one step, and says whether there is more to do.
pub(super) fn prune(db: &mut Connection, history: History) -> Result<bool> {
    let change = db.transaction()?;
    let removed = remove_some(&change, history)?;
    change.commit()?;
    Ok(removed == MOST_RECORDS || shrink(db, history.max_size)?)
}

fn remove_some(db: &Connection, history: History) -> Result<usize> {
    let mut statement = db.prepare_cached("SELECT tenant, size FROM sizes WHERE size > 0")?;
    let mut sizes: Vec<(String, i64)> =
        statement.query_map([], |row| Ok((row.get(0)?, row.get(1)?)))?.collect::<Result<_>>()?;
    let (expired, mut removed) = (now().saturating_sub(history.max_age.as_micros() as i64), 0);
    for (tenant, size) in &mut sizes {
        while removed < MOST_RECORDS {
            let Some((created, _)) = oldest(db, tenant)?.filter(|(_, ended)| *ended < expired) else { break };
            *size -= tables::remove(db, created)?;
            removed += 1;
        }
    }
    // Whoever holds the most gives way, so that a busy tenant cannot push out a quiet one's outcomes.
    while removed < MOST_RECORDS && sizes.iter().map(|(_, size)| *size as u64).sum::<u64>() > history.max_size {
        let Some((tenant, size)) = sizes.iter_mut().max_by_key(|(_, size)| *size) else { break };
        let Some((created, _)) = oldest(db, tenant)? else { break };
        *size -= tables::remove(db, created)?;
        removed += 1;
    }
    Ok(removed)
}

/// The tenant's run that ended first, and when.
fn oldest(db: &Connection, tenant: &str) -> Result<Option<(i64, i64)>> {
    let sql = "SELECT created, ended FROM runs WHERE tenant = ? AND ended IS NOT NULL ORDER BY ended LIMIT 1";
    db.prepare_cached(sql)?.query_row([tenant], |row| Ok((row.get(0)?, row.get(1)?))).optional()
}

/// Gives free pages back while the file is past the limit. Below it, they are kept for new records.
fn shrink(db: &Connection, max_size: u64) -> Result<bool> {
    let read = |name: &str| db.pragma_query_value(None, name, |row| row.get::<_, i64>(0));
    let excess = read("page_count")? - (max_size / read("page_size")? as u64) as i64;
    let wanted = excess.min(read("freelist_count")?);
    if wanted <= 0 {
        return Ok(false);
    }
    let mut vacuum = db.prepare(&format!("PRAGMA incremental_vacuum({})", wanted.min(MOST_FREED_PAGES)))?;
    // Each row frees one page.
    let freed = vacuum.query_map([], |_| Ok(()))?.collect::<Result<Vec<()>>>()?.len();
    Ok(freed > 0 && wanted > MOST_FREED_PAGES)
}

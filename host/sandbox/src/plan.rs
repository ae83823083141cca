//! The system calls by which a forked leader confines itself. Its parent replays them, and needs to know no more.
//!
//! A step is `[what, number, arguments…]`. An argument is a number, `{"fd": n}` for the nth descriptor that came
//! with the request, `{"hex": bytes}` for a pointer, `"name"` and `"name_length"` for the tree's name, or `"last"`
//! for the result of the step before.

use serde_json::{Value, json};

use crate::Spec;
use crate::protocol::{LANDLOCK_READ, NAMESPACES};

/// Free in any parent, and within any limit on open files.
const SPARE_FD: i32 = 200;

fn pointer(bytes: &[u8]) -> Value {
    json!({ "hex": bytes.iter().map(|byte| format!("{byte:02x}")).collect::<String>() })
}

/// The plan for leaders that get `slots` descriptors.
///
/// `parent` runs before the fork. `holder`, if there is one, runs in a process that stays between the parent and
/// the leader. `leader` runs before the leader reports to its watcher, and `last` after the watcher has answered.
pub(crate) fn for_forks(spec: &Spec, slots: usize) -> Value {
    // Descriptor 0 is the socket for reports.
    let mut next = 1..;
    let mut fd = || json!({ "fd": next.next() });
    let slot_fds: Vec<_> = (0..slots).map(|_| fd()).collect();
    let (mut parent, mut holder, mut leader) = (Vec::new(), Vec::new(), Vec::new());
    if spec.layers.namespaces {
        for name in NAMESPACES.into_iter().filter(|name| *name != "net" || spec.private_network()) {
            let step = json!([format!("join the call's {name} namespace"), libc::SYS_setns, fd(), 0]);
            // Only children can be born in another pid namespace.
            if name == "pid" { parent.push(step) } else { leader.push(step) }
        }
        let header = pointer(&[0x2008_0522_u32.to_ne_bytes(), [0; 4]].concat());
        leader.push(json!(["drop capabilities", libc::SYS_capset, header, pointer(&[0; 24])]));
    } else {
        holder.push(json!(["become a subreaper", libc::SYS_prctl, libc::PR_SET_CHILD_SUBREAPER, 1]));
    }
    leader.push(json!(["start a session", libc::SYS_setsid]));
    if spec.layers.landlock_abi > 0 {
        let ruleset = fd();
        if !spec.layers.namespaces {
            let rule = pointer(&[&LANDLOCK_READ.to_ne_bytes()[..], &SPARE_FD.to_ne_bytes()].concat());
            leader.push(json!([
                "open /proc/self",
                libc::SYS_openat,
                libc::AT_FDCWD,
                pointer(b"/proc/self\0"),
                libc::O_PATH
            ]));
            leader.push(json!(["hold /proc/self", libc::SYS_dup3, "last", SPARE_FD, 0]));
            leader.push(json!(["grant /proc/self", libc::SYS_landlock_add_rule, ruleset, 1, rule, 0]));
        }
        leader.push(json!(["enforce Landlock", libc::SYS_landlock_restrict_self, ruleset, 0]));
    }
    if spec.needs_broker() {
        let first_of_tree = if spec.layers.namespaces { &mut leader } else { &mut holder };
        first_of_tree.push(json!(["reach the broker", libc::SYS_write, fd(), "name", "name_length"]));
    }
    let place = |(slot, fd)| {
        json!(["place a descriptor", libc::SYS_dup3, fd, slot, if slot > 2 { libc::O_CLOEXEC } else { 0 }])
    };
    let mut last: Vec<_> = slot_fds.iter().enumerate().map(place).collect();
    last.push(json!(["close the parent's descriptors", libc::SYS_close_range, slots, u32::MAX, 0]));
    json!({ "parent": parent, "holder": holder, "leader": leader, "last": last })
}

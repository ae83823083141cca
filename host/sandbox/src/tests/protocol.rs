//! The messages between the host and the supervisor.

use std::ffi::OsString;
use std::io;
use std::os::unix::ffi::OsStringExt;

use crate::protocol::*;

/// The expected bytes, written out by hand.
#[derive(Default)]
struct Bytes(Vec<u8>);

fn tag(tag: u8) -> Bytes {
    Bytes(vec![tag])
}

impl Bytes {
    fn byte(mut self, byte: u8) -> Self {
        self.0.push(byte);
        self
    }

    fn number(mut self, number: u64) -> Self {
        self.0.extend(number.to_le_bytes());
        self
    }

    fn text(mut self, text: impl AsRef<[u8]>) -> Self {
        self = self.number(text.as_ref().len() as u64);
        self.0.extend(text.as_ref());
        self
    }
}

/// The message has these bytes, they decode to a message that has them too, and no shorter part of them decodes.
#[track_caller]
fn check<T: Wire>(message: T, Bytes(expected): Bytes) {
    assert_eq!(encode(&message), expected);
    let mut rest = &expected[..];
    let decoded = T::take(&mut rest).expect("the whole message decodes");
    assert!(rest.is_empty(), "{} bytes were not read", rest.len());
    assert_eq!(encode(&decoded), expected);
    for length in 0..expected.len() {
        assert!(decode::<T>(&expected[..length]).is_none(), "{length} of {} bytes decode", expected.len());
    }
}

#[test]
fn a_setup_round_trips() {
    let setup = Setup {
        namespaces: true,
        private_network: false,
        landlock_abi: 6,
        filter: Some(OsString::from_vec(vec![0, 0xFF])),
        home: "/home".into(),
        support_files: vec![("wrapper.py".into(), "pass".into())],
        paths: vec![("/usr".into(), Access::Read), ("/usr/private".into(), Access::Hidden)],
        roots: vec![("/data".into(), Access::Write)],
        links: vec![("/lib".into(), "usr/lib".into())],
        workspace: None,
        max_file_size: Some(u64::MAX),
        terminal: true,
        announces_roots: false,
        makes_sockets: true,
        aliases: vec![("/workspace".into(), "work".into())],
    };
    let bytes = Bytes::default().byte(1).byte(0).number(6).byte(1).text([0, 0xFF]).text("/home");
    let bytes = bytes.number(1).text("wrapper.py").text("pass");
    let bytes = bytes.number(2).text("/usr").byte(2).text("/usr/private").byte(3);
    let bytes = bytes.number(1).text("/data").byte(0);
    let bytes = bytes.number(1).text("/lib").text("usr/lib");
    let bytes = bytes.byte(0).byte(1).number(u64::MAX).byte(1).byte(0).byte(1);
    check(setup, bytes.number(1).text("/workspace").text("work"));
}

#[test]
fn a_request_of_each_origin_round_trips() {
    let command = || Command { argv: vec!["sh".into(), "".into()], env: vec![("A".into(), "é".into())] };
    let request = |origin| Request { name: "tree".into(), origin, slots: vec![true, false] };
    let start = |origin| Bytes::default().text("tree").byte(origin);
    let with_command = |origin| start(origin).number(2).text("sh").text("").number(1).text("A").text([0xC3, 0xA9]);
    let with_slots = |bytes: Bytes| bytes.number(2).byte(1).byte(0);
    check(request(Origin::Program { command: command() }), with_slots(with_command(0)));
    check(request(Origin::Parent { command: command() }), with_slots(with_command(1)));
    check(request(Origin::Fork), with_slots(start(2)));
    check(request(Origin::Spawner { command: None }), with_slots(start(3).byte(0)));
}

#[test]
fn each_order_round_trips() {
    let caps = Caps { memory: 1 << 40, tasks: 256, scratch: 3 };
    check(Order::Watch { caps }, tag(0).number(1 << 40).number(256).number(3));
    check(Order::Measure, tag(1));
    check(Order::Kill, tag(2));
    check(Order::Terminate, tag(3));
    check(Order::Grant { grants: Vec::new() }, tag(4).number(0));
    let path = OsString::from_vec(b"not \xFF UTF-8".to_vec()).into();
    let grants = vec![LateGrant { root: 2, path, access: Access::Device, identity: (8, 9) }];
    check(Order::Grant { grants }, tag(4).number(1).number(2).text(b"not \xFF UTF-8").byte(1).number(8).number(9));
    check(Order::Loaded, tag(5));
    check(Order::ShareScratch, tag(6));
    check(Order::Dismiss, tag(7));
    check(Order::AskForStack, tag(8));
    check(Order::Reusable, tag(9));
    check(Order::LimitCpu { ns: 7 }, tag(10).number(7));
    check(Order::Evict, tag(11));
}

#[test]
fn each_event_round_trips() {
    use Stage::{Confine, Exhausted, Grant, Namespaces, Parent, Program, Scratch, Supervisor};

    let measures = Measures { cpu_ns: 7, peak_memory: 4096 };
    check(Event::Ready, tag(0));
    for (number, stage) in (0..).zip([Scratch, Namespaces, Grant, Confine, Program, Parent, Supervisor, Exhausted]) {
        check(Event::Failed { stage, message: "no room".into() }, tag(1).byte(number).text("no room"));
    }
    check(Event::Measured { measures }, tag(2).number(7).number(4096));
    for (cause, bytes) in [
        (Cause::Exited { status: Some(0x100) }, tag(3).byte(0).byte(1).number(0x100)),
        (Cause::Exited { status: None }, tag(3).byte(0).byte(0)),
        (Cause::Killed, tag(3).byte(1)),
        (Cause::Memory, tag(3).byte(2)),
        (Cause::Tasks, tag(3).byte(3)),
        (Cause::Scratch, tag(3).byte(4)),
        (Cause::Timeout, tag(3).byte(5)),
        (Cause::Cpu, tag(3).byte(6)),
    ] {
        check(Event::Ended { cause, measures }, bytes.number(7).number(4096));
    }
    check(Event::Granted, tag(4));
    check(Event::Evicted { pid: 7 }, tag(5).number(7));
}

/// A new variant fails this test, which is the reminder to give it a round trip above.
#[test]
fn tags_past_the_last_variant_are_refused() {
    fn known_tags<T: Wire>() -> Vec<u8> {
        // Zeros are a valid value of every field.
        (0..=u8::MAX).filter(|tag| decode::<T>(&[&[*tag][..], &[0; 64]].concat()).is_some()).collect()
    }
    assert_eq!(known_tags::<Access>(), [0, 1, 2, 3]);
    assert_eq!(known_tags::<Origin>(), [0, 1, 2, 3]);
    assert_eq!(known_tags::<Order>(), [0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11]);
    assert_eq!(known_tags::<Stage>(), [0, 1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(known_tags::<Cause>(), [0, 1, 2, 3, 4, 5, 6]);
    assert_eq!(known_tags::<Event>(), [0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_huge_length_is_refused_before_anything_is_allocated_for_it() {
    for length in [1 << 50, u64::MAX] {
        assert!(decode::<Order>(&tag(4).number(length).number(0).0).is_none());
        assert!(decode::<Event>(&tag(1).byte(0).number(length).byte(b'x').0).is_none());
    }
}

#[test]
fn a_message_for_people_must_be_utf8() {
    assert!(decode::<Event>(&tag(1).byte(0).text(b"\x7F").0).is_some());
    assert!(decode::<Event>(&tag(1).byte(0).text(b"\xFF").0).is_none());
}

#[test]
fn only_a_shortage_takes_the_blame_from_a_stage() {
    let blamed = |errno| Stage::Grant.blamed_for(&io::Error::from_raw_os_error(errno));
    for errno in [libc::EAGAIN, libc::ENOMEM, libc::ENFILE, libc::EMFILE, libc::ETOOMANYREFS] {
        assert_eq!(blamed(errno), Stage::Exhausted, "{errno}");
    }
    for errno in [libc::EPERM, libc::ENOENT, libc::EACCES, libc::EINVAL] {
        assert_eq!(blamed(errno), Stage::Grant, "{errno}");
    }
    assert_eq!(Stage::Grant.blamed_for(&io::ErrorKind::BrokenPipe.into()), Stage::Grant);
}

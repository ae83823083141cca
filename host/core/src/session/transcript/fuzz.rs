//! Reads transcripts whose files are damaged.

use std::fs;
use std::path::Path;

use super::index::STRIDE;
use super::segment::HEADER_SIZE;
use super::store::Store;
use crate::fuzz::fuzz;

fn log(fields: &str, output: &str) -> Vec<u8> {
    format!("{:<1$}\n{output}", format!("handler-transcript 1 {fields}"), HEADER_SIZE as usize - 1).into()
}

fn open(folder: &Path) -> Store {
    Store::new(Some(folder.into()), 1 << 20)
}

#[test]
fn a_damaged_index_never_gives_a_wrong_line() {
    let folder = tempfile::tempdir().unwrap();
    let lines: Vec<_> = (0..40).map(|number| format!("{number}{}", "x".repeat(STRIDE as usize / 8))).collect();
    fs::write(folder.path().join("output.log"), log("id=1 start=0 whole=0 line=0", &lines.join("\r\n\n"))).unwrap();
    open(folder.path()).lines(0, 1).unwrap();
    let index = folder.path().join("output.index");
    fuzz(&[&fs::read(&index).unwrap()], &["\0\0\0\0\0\0\0\0"], |input| {
        fs::write(&index, input).unwrap();
        let first = input.iter().map(|byte| usize::from(*byte)).sum::<usize>() % (lines.len() - 1);
        let found = open(folder.path()).lines(first as i64, 2).unwrap().unwrap();
        assert!(found.lines == lines[first..first + 2] && found.total == lines.len() as u64);
        // One that is found damaged is replaced.
        fs::read(&index).unwrap() == input
    });
}

#[test]
fn a_damaged_log_is_refused_or_read_consistently() {
    let folder = tempfile::tempdir().unwrap();
    let seeds = [
        log("id=1 start=0 whole=0 line=0", "one\r\n\r\n\x1b[31mtwo\x1b[0m\n\x1eé\nab\x08c\rd"),
        log("id=0000000000000001 start=fffffffffffffffe whole=0000000000000002 line=7fffffffffffff00", "lost\nkept\n"),
        log("id=0000000000000001 start=0000000000000100 whole=0000000000000100 line=0000000000000007", "a\nb\n"),
    ];
    let words =
        ["f", "ffffffffffffffff", "\x1b[", "\x1b]", "9999C", "9999D", "9999b", "K", "@", "P", "\r", "\x08", "\t"];
    fuzz(&seeds.each_ref().map(Vec::as_slice), &words, |input| {
        fs::write(folder.path().join("output.log"), input).unwrap();
        let mut store = open(folder.path());
        let found = match store.lines(0, usize::MAX) {
            Ok(found) => found.unwrap(),
            Err(why) => {
                assert!(why.to_string().contains("is damaged"), "{why}");
                return false;
            }
        };
        assert_eq!(found.offset + found.lines.len() as u64, found.total);
        assert!(found.lines.iter().all(|line| !line.is_empty() && !line.contains(['\n', '\r', '\x1b'])));
        assert_eq!(store.lines(-1, 1).unwrap().unwrap().lines.last(), found.lines.last());
        let (end, _) = store.end().unwrap();
        if let Some((offset, bytes)) = store.read(0, usize::MAX).unwrap() {
            assert!(input[HEADER_SIZE as usize..].ends_with(&bytes) && offset + bytes.len() as u64 == end);
        }
        true
    });
}

#[test]
fn impossible_counts_in_a_header_are_damage() {
    let folder = tempfile::tempdir().unwrap();
    for fields in ["id=1 start=100 whole=0 line=0", "id=1 start=0 whole=0 line=ffffffffffffffff"] {
        fs::write(folder.path().join("output.log"), log(fields, "a\nb\n")).unwrap();
        assert!(open(folder.path()).end().unwrap_err().to_string().contains("is damaged"), "{fields}");
    }
}

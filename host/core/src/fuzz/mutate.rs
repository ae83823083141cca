//! A seeded mutation fuzzer for unit tests. It has no coverage feedback: an input that a parser accepts is bred from.
//!
//! A target runs the same few thousand cases every time. With `HANDLER_FUZZ_SECONDS` set, it runs for that long from a
//! new seed, or from `HANDLER_FUZZ_SEED`.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant, SystemTime};

const QUICK_CASES: u64 = 3000;
const MAX_INPUT: usize = 4096;
const MAX_CORPUS: usize = 256;
/// What tends to matter to any parser.
const AWKWARD: &[&[u8]] = &[
    b"\0",
    b"\n",
    b"\r\n",
    b" ",
    b"\"",
    b"\\",
    b"\xFF",
    b"\xC3\xA9",
    b"\xF0\x9F\x98\x80",
    b"\xEF\xBB\xBF",
    b"0",
    b"-1",
    b"65536",
    b"18446744073709551615",
];

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }

    /// A part of something this long: mostly a short one.
    fn span(&mut self, length: usize) -> std::ops::Range<usize> {
        let start = self.below(length + 1);
        let most = if self.below(4) == 0 { length - start } else { (length - start).min(4) };
        start..start + self.below(most + 1)
    }
}

/// Feeds `check` mutations of the seeds, with the parser's own `words` mixed in.
///
/// `check` panics if a property is broken, and otherwise says whether the parser accepted the input.
pub(crate) fn fuzz(seeds: &[&[u8]], words: &[&str], mut check: impl FnMut(&[u8]) -> bool) {
    let number = |name| std::env::var(name).ok().map(|text| text.parse::<u64>().expect(name));
    let end = number("HANDLER_FUZZ_SECONDS").map(|seconds| Instant::now() + Duration::from_secs(seconds));
    let fresh = || SystemTime::UNIX_EPOCH.elapsed().map_or(1, |time| time.as_nanos() as u64);
    let seed = number("HANDLER_FUZZ_SEED").unwrap_or_else(|| if end.is_some() { fresh() } else { 1 });
    let mut passes = |input: &[u8]| {
        catch_unwind(AssertUnwindSafe(|| check(input)))
            .unwrap_or_else(|_| panic!("HANDLER_FUZZ_SEED={seed} fails on b\"{}\"", input.escape_ascii()))
    };
    for input in seeds {
        assert!(passes(input), "the seed b\"{}\" is refused", input.escape_ascii());
    }

    let words: Vec<&[u8]> = words.iter().map(|word| word.as_bytes()).chain(AWKWARD.iter().copied()).collect();
    let mut corpus: Vec<Vec<u8>> = seeds.iter().map(|seed| seed.to_vec()).collect();
    let (mut random, mut cases, mut accepted) = (Random(seed), 0, 0);
    while end.map_or(cases < QUICK_CASES, |end| Instant::now() < end) {
        // Half start from a seed, or the corpus would drift to the dullest input that is accepted.
        let choice = if random.below(2) == 0 { seeds.len() } else { corpus.len() };
        let mut input = corpus[random.below(choice)].clone();
        for _ in 0..[1, 1, 2, 5][random.below(4)] {
            mutate(&mut input, &corpus, &words, &mut random);
        }
        cases += 1;
        if passes(&input) {
            accepted += 1;
            if corpus.len() == MAX_CORPUS {
                corpus.swap_remove(seeds.len() + random.below(MAX_CORPUS - seeds.len()));
            }
            corpus.push(input);
        }
    }
    println!("seed {seed}: {cases} cases, {accepted} accepted");
    assert!(0 < accepted && accepted < cases, "the cases must reach both sides of the parser");
}

fn mutate(input: &mut Vec<u8>, corpus: &[Vec<u8>], words: &[&[u8]], random: &mut Random) {
    let span = random.span(input.len());
    let replacement = match random.below(7) {
        0 => Vec::new(),
        1 => vec![random.below(256) as u8],
        2 => input[span.clone()].iter().map(|byte| byte ^ 1 << random.below(8)).collect(),
        3 => input[span.clone()].repeat([2, 3, 70, 300][random.below(4)]),
        4 => {
            let other = &corpus[random.below(corpus.len())];
            other[random.span(other.len())].to_vec()
        }
        5 => [words[random.below(words.len())], &input[span.clone()]].concat(),
        _ => words[random.below(words.len())].to_vec(),
    };
    input.splice(span, replacement);
    input.truncate(MAX_INPUT);
}

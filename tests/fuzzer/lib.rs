//! Generates inputs by mutating samples, a word or a byte at a time. An input that produces a new
//! kind of outcome becomes a sample too.
//!
//! Runs are deterministic. `FUZZ=100` multiplies the number of inputs by 100.

use std::collections::HashSet;

use fastrand::Rng;

/// Replacement words that parsers often mishandle.
const EDGE_CASE_TOKENS: &[&[u8]] = &[
    b"",
    b"0",
    b"-1",
    b"-0.0",
    b"1e999",
    b"4294967296",
    b"9223372036854775808",
    b"NaN",
    b"inf",
    b"170141183460469231731687303715884105727",
    b"null",
    b"true",
    b"[]",
    b"{}",
    b"\"\"",
    b"''",
    b"\"\\ud800\"",
    b"\\u0000",
    b"\0",
    b"\xff",
    b"\xef\xbb\xbf",
    b"\r\n",
    b"\x1b[2J",
    b"..",
    b"~",
    b"%",
    b"&x;",
    b"<![CDATA[",
    b"\xe9\x94\x99",
    b"\xf0\x9f\x98\x80",
    b"99999999999y",
];
const MAX_INPUT_BYTES: usize = 1 << 16;

/// An iterator over mutated inputs. Prints the last input if it is dropped during a panic.
pub struct Fuzzer {
    rng: Rng,
    samples: Vec<Vec<u8>>,
    outcome_kinds: HashSet<String>,
    last_input: Vec<u8>,
    remaining_rounds: usize,
}

impl Fuzzer {
    /// Creates a fuzzer that yields `round_count` mutations of `samples`, times `FUZZ` if set.
    pub fn new(samples: impl IntoIterator<Item = impl AsRef<[u8]>>, round_count: usize) -> Self {
        let multiplier =
            std::env::var("FUZZ").map_or(1, |text| text.parse().expect("FUZZ is a number"));
        Self {
            rng: Rng::with_seed(0),
            samples: samples.into_iter().map(|sample| sample.as_ref().into()).collect(),
            outcome_kinds: HashSet::new(),
            last_input: Vec::new(),
            remaining_rounds: round_count * multiplier,
        }
    }

    /// Records the `outcome` of the last input, which becomes a sample if the kind is new. The kind
    /// is the first 48 letters outside quotes.
    pub fn record_outcome(&mut self, outcome: impl std::fmt::Display) {
        let outcome = outcome.to_string();
        let unquoted = outcome.split(['"', '`']).step_by(2).flat_map(str::chars);
        if self.outcome_kinds.insert(unquoted.filter(char::is_ascii_alphabetic).take(48).collect())
        {
            self.samples.push(self.last_input.clone());
        }
    }

    /// Asserts that the inputs produced at least `minimum_count` kinds of outcome.
    #[track_caller]
    pub fn assert_outcome_kinds(self, minimum_count: usize) {
        println!("{} kinds of outcome", self.outcome_kinds.len());
        assert!(
            self.outcome_kinds.len() >= minimum_count,
            "too few kinds of outcome: {:#?}",
            self.outcome_kinds
        );
    }

    /// Splits a random sample into words and single other bytes, followed by an empty word.
    fn tokenize_random_sample(&mut self) -> Vec<Vec<u8>> {
        let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-".contains(byte);
        let sample = &self.samples[self.rng.usize(..self.samples.len())];
        let words = sample.chunk_by(|a, b| is_word(a) && is_word(b));
        words.map(Into::into).chain([Vec::new()]).collect()
    }

    /// Applies one random mutation to `words`.
    fn mutate(&mut self, words: &mut Vec<Vec<u8>>) {
        let other = self.tokenize_random_sample();
        let rng = &mut self.rng;
        // Replacing a word with a word keeps the syntax valid, so the input gets past the parser.
        let mut pick_word_index = |words: &[Vec<u8>]| {
            let candidates = std::iter::repeat_with(|| rng.usize(..words.len())).take(8);
            candidates.reduce(|a, b| if words[a].len() > 1 { a } else { b }).unwrap_or(0)
        };
        let target_index = pick_word_index(words);
        let source_index = pick_word_index(&other);
        let position = rng.usize(..words.len());
        let span = position..words.len().min(position + rng.usize(1..12));
        match rng.u8(..12) {
            0..4 => words[target_index].clone_from(&other[source_index]),
            4..7 => {
                words[target_index] = EDGE_CASE_TOKENS[rng.usize(..EDGE_CASE_TOKENS.len())].into()
            }
            7 => words[position] = words[span].concat().repeat(1 << rng.u8(..9)),
            8 => words[span].fill(Vec::new()),
            9 => words.insert(
                position,
                other[source_index..other.len().min(source_index + span.len())].concat(),
            ),
            10 => words[position].iter_mut().take(1).for_each(|byte| *byte ^= 1 << rng.u8(..8)),
            _ => words.truncate(position + 1),
        }
    }
}

impl Iterator for Fuzzer {
    type Item = Vec<u8>;

    /// Returns a random sample after 1 to 3 mutations, or `None` once no rounds remain.
    fn next(&mut self) -> Option<Vec<u8>> {
        self.remaining_rounds = self.remaining_rounds.checked_sub(1)?;
        let mut words = self.tokenize_random_sample();
        for _ in 0..self.rng.usize(2..7) / 2 {
            self.mutate(&mut words);
        }
        self.last_input = words.concat();
        self.last_input.truncate(MAX_INPUT_BYTES);
        Some(self.last_input.clone())
    }
}

impl Drop for Fuzzer {
    /// Prints the latest input if the test is panicking.
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("The latest input was: {}", self.last_input.escape_ascii());
        }
    }
}

/// Parses `input` as HTTP replies, one per line: a three-digit status, a space and the body. An
/// invalid status becomes 200.
pub fn parse_replies(input: &[u8]) -> Vec<(u16, &[u8])> {
    let lines = input.split(|byte| *byte == b'\n');
    let parts = lines.map(|line| line.split_at_checked(4).unwrap_or((b"", line)));
    let parse_status = |start| str::from_utf8(start).ok()?.trim().parse().ok();
    parts.map(|(start, body)| (parse_status(start).unwrap_or(200), body)).collect()
}

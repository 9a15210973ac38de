//! Removes config values from an error message.
//!
//! Any value may be a misplaced secret, and messages come from serde, other libraries and
//! adapters. So the message is compared with the values themselves, and no key name matters.

use std::{
    collections::{HashMap, HashSet},
    ops::Range,
};

/// A part of a value is recognized from this many letters and digits, in any case or punctuation.
const FRAGMENT_LENGTH: usize = 8;
/// Shorter values are recognized only in quotes, since they also occur as ordinary words.
const MIN_UNQUOTED_LENGTH: usize = 3;
const MAX_MESSAGE_BYTES: usize = 16 << 10;

/// A config value that must not appear in an error message.
pub(crate) struct PrivateValue {
    /// Replaces the value, in angle brackets.
    pub label: String,
    /// Each way in which a message may spell the value.
    pub spellings: Vec<String>,
    /// Whether the error is about this value, and so may quote a part of it of any length.
    pub is_subject: bool,
}

/// A byte range of the message, and the label that replaces it.
type Match<'a> = (Range<usize>, &'a str);

/// Replaces each of `values` in `message` by its label. `public_names` are never replaced.
pub(crate) fn redact_values(
    message: &str,
    values: &[PrivateValue],
    public_names: &HashSet<&str>,
) -> String {
    let mut matches: Vec<_> = find_whole_values(message, values).collect();
    matches.extend(find_quoted_part(message, values));
    let message = &message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)];
    matches.retain(|(range, _)| range.start < message.len());
    matches.extend(find_fragments(message, values).filter(|(range, _)| {
        let is_separator = |c: char| !c.is_alphanumeric() && !"_-".contains(c);
        let mut words = message[range.clone()].split(is_separator);
        !words.all(|word| word.is_empty() || public_names.contains(word))
    }));
    let expected_names = find_expected_names(message);
    matches.retain(|(range, _)| {
        let is_expected = expected_names.start <= range.start && range.end <= expected_names.end;
        !is_expected && !message.get(range.clone()).is_some_and(|text| public_names.contains(text))
    });

    matches.sort_by_key(|(range, _)| range.start);
    let mut redacted = String::new();
    let mut offset = 0;
    for (range, label) in matches {
        if range.start > offset || redacted.is_empty() {
            redacted += &format!("{}<{label}>", &message[offset..range.start]);
        }
        offset = offset.max(range.end).min(message.len());
    }
    redacted + &message[offset..]
}

/// Finds each spelling of `values` that occurs in `message` as a whole word.
fn find_whole_values<'a>(
    message: &'a str,
    values: &'a [PrivateValue],
) -> impl Iterator<Item = Match<'a>> {
    let spellings = values.iter().flat_map(|value| {
        value
            .spellings
            .iter()
            .filter(|spelling| !spelling.is_empty())
            .map(|spelling| (spelling, value.label.as_str()))
    });
    spellings.flat_map(move |(spelling, label)| {
        message.match_indices(spelling.as_str()).filter_map(move |(start, _)| {
            let end = start + spelling.len();
            let neighbors = [message[..start].chars().next_back(), message[end..].chars().next()];
            let is_match = match spelling.len() < MIN_UNQUOTED_LENGTH {
                true => neighbors.iter().all(|neighbor| matches!(neighbor, Some('"' | '`' | '\''))),
                false => !neighbors.iter().flatten().any(|neighbor| neighbor.is_alphanumeric()),
            };
            is_match.then_some((start..end, label))
        })
    })
}

/// Finds the first double-quoted string in `message`, if it is part of the error's subject value.
fn find_quoted_part<'a>(message: &str, values: &'a [PrivateValue]) -> Option<Match<'a>> {
    let (before, rest) = message.split_once('"')?;
    let quoted = rest.split_once('"').filter(|(quoted, _)| !quoted.is_empty())?.0;
    let contains_quoted = |value: &&PrivateValue| {
        value.is_subject && value.spellings.iter().any(|spelling| spelling.contains(quoted))
    };
    let start = before.len() + 1;
    Some((start..start + quoted.len(), &values.iter().find(contains_quoted)?.label))
}

/// Runs of [`FRAGMENT_LENGTH`] or more that `message` shares with a value, widened to whole words.
fn find_fragments<'a>(
    message: &str,
    values: &'a [PrivateValue],
) -> impl Iterator<Item = Match<'a>> {
    let normalize = |text: &str| -> (Vec<usize>, Vec<char>) {
        let characters = text.char_indices().filter(|(_, c)| c.is_alphanumeric());
        characters.map(|(offset, c)| (offset, c.to_ascii_lowercase())).unzip()
    };
    let mut labels = HashMap::new();
    for value in values {
        for (_, characters) in value.spellings.iter().map(|spelling| normalize(spelling)) {
            for fragment in characters.array_windows::<FRAGMENT_LENGTH>() {
                labels.entry(*fragment).or_insert(value.label.as_str());
            }
        }
    }
    let (offsets, characters) = normalize(message);
    let mut matches = Vec::<Match>::new();
    for (index, fragment) in characters.array_windows::<FRAGMENT_LENGTH>().enumerate() {
        let Some(label) = labels.get(fragment) else { continue };
        let start = message[..offsets[index]].trim_end_matches(char::is_alphanumeric).len();
        let tail = &message[offsets[index + FRAGMENT_LENGTH - 1]..];
        let end = message.len() - tail.trim_start_matches(char::is_alphanumeric).len();
        match matches.last_mut() {
            Some((previous, _)) if start < previous.end => previous.end = end,
            _ => matches.push((start..end, label)),
        }
    }
    matches.into_iter()
}

/// Finds the list of expected fields or variants in a serde `message`. It holds no config value.
fn find_expected_names(message: &str) -> Range<usize> {
    let is_from_serde =
        ["unknown field `", "unknown variant `"].iter().any(|prefix| message.contains(prefix));
    match message.rfind("`, expected ").filter(|_| is_from_serde) {
        Some(start) => start..message[start..].find(';').map_or(message.len(), |end| start + end),
        None => 0..0,
    }
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

    use super::*;

    /// Returns `message` after redacting one private value, labelled `value`.
    fn redact_value(message: &str, value: &str) -> String {
        let quoted = format!("{value:?}");
        let spellings = vec![value.into(), quoted[1..quoted.len() - 1].into()];
        let values = [PrivateValue { label: "value".into(), spellings, is_subject: true }];
        redact_values(message, &values, &["compensate", "bank"].into())
    }

    #[test]
    fn redaction_replaces_values_and_fragments_and_keeps_other_text() {
        for (message, value, expected) in [
            ("the pin 4711 is too short", "4711", "the pin <value> is too short"),
            ("integer `0`, expected 1 to 10", "0", "integer `<value>`, expected 1 to 10"),
            ("bad key sk_live_51Hx9", "Bearer sk_live_51Hx9", "bad key <value>"),
            ("https://h.test/T0KEN is denied", "HTTPS://H.test/T0KEN?a", "<value> is denied"),
            ("no adapter \"htp\" exists", "builtin:htp", "no adapter \"<value>\" exists"),
            ("compensate: has no path", "/compensate", "compensate: has no path"),
            ("did you mean \"bank\"?", "banks", "did you mean \"bank\"?"),
            (
                "unknown variant `sag`, expected `saga` or `pivot`",
                "sag",
                "unknown variant `<value>`, expected `saga` or `pivot`",
            ),
        ] {
            assert_eq!(redact_value(message, value), expected);
        }
    }

    #[test]
    fn redaction_removes_random_values_in_any_quoting() {
        let alphabet: Vec<char> = "XYZQ789é密 \"`'\\\n;,/_-=".chars().collect();
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..2000 {
            let length = rng.random_range(3..40);
            let value: String = (0..length).map(|_| *alphabet.choose(&mut rng).unwrap()).collect();
            for message in [
                format!("invalid type: string {value:?}, expected a map"),
                format!("unknown variant `{value}`, expected `a` or `b`"),
                format!("cannot use {value} here"),
            ] {
                let redacted = redact_value(&message, &value);
                assert!(!redacted.contains(|c| "XYZQ789é密".contains(c)), "{value:?}: {redacted}");
            }
        }
    }
}

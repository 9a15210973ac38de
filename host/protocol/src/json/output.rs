//! Writes compact JSON into one buffer.

/// A JSON text buffer with a maximum length.
pub(super) struct Output {
    text: String,
    /// The total length pushed so far. `text` stops growing once this exceeds `max_length`.
    length: usize,
    max_length: usize,
}

impl Output {
    /// Creates a buffer that preallocates `capacity` bytes and stores at most `max_length`.
    pub fn new(capacity: usize, max_length: usize) -> Self {
        Self { text: String::with_capacity(capacity.min(max_length)), length: 0, max_length }
    }

    /// Appends `text` verbatim.
    pub fn push_text(&mut self, text: &str) {
        self.length += text.len();
        if self.length <= self.max_length {
            self.text += text;
        }
    }

    /// Appends `text` as an escaped JSON string.
    pub fn push_quoted(&mut self, text: &str) {
        self.push_text(&serde_json::to_string(text).expect("every string serializes"));
    }

    /// Appends an array, or an object if `is_object`, of `entries`. `push_value` writes each value.
    pub fn push_container<'a, T>(
        &mut self,
        is_object: bool,
        entries: impl Iterator<Item = (Option<&'a str>, T)>,
        mut push_value: impl FnMut(&mut Self, T),
    ) {
        self.push_text(if is_object { "{" } else { "[" });
        for (index, (key, value)) in entries.enumerate() {
            if index > 0 {
                self.push_text(",");
            }
            if let Some(key) = key {
                self.push_quoted(key);
                self.push_text(":");
            }
            push_value(self, value);
        }
        self.push_text(if is_object { "}" } else { "]" });
    }

    /// Returns the JSON text. The error is the total length, if that exceeds `max_length`.
    pub fn into_text(self) -> Result<String, usize> {
        if self.length > self.max_length {
            return Err(self.length);
        }
        Ok(self.text)
    }
}

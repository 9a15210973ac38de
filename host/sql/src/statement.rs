//! Finds a statement's placeholders, and checks that it is a single statement.
//!
//! Only quotes and comments are parsed. All other syntax is left to the server.

use crate::{Dialect, Error, Fault, raw::join_fragments};

/// One SQL statement, split at its placeholders.
pub struct Statement<'a> {
    /// The text around the placeholders.
    pieces: Vec<&'a str>,
    /// For each placeholder in turn, what follows its colon. Empty for a `?`.
    pub names: Vec<&'a str>,
    /// The first word.
    pub verb: &'a str,
    /// Whether it names a MySQL user variable, which outlives the transaction.
    pub(crate) has_user_variable: bool,
}

impl<'a> Statement<'a> {
    /// Parses `sql` that has a `?` for each value.
    pub fn parse_positional(sql: &'a str, dialect: Dialect) -> Result<Self, Error> {
        Self::parse(sql, dialect, false)
    }

    /// Parses `sql` that has `:name` or `:dotted.name` for each value, either of which may end in
    /// `?`. Any other `?` is left alone on PostgreSQL, where it is an operator.
    pub fn parse_named(sql: &'a str, dialect: Dialect) -> Result<Self, Error> {
        Self::parse(sql, dialect, true)
    }

    /// Fails unless `sql` is one statement in the placeholder style that `is_named` selects.
    fn parse(sql: &'a str, dialect: Dialect, is_named: bool) -> Result<Self, Error> {
        let reject = |message: &str| Err(Error::new(Fault::Rejected, "BAD_STATEMENT", message));
        if sql.contains('\0') {
            return reject("the statement contains a NUL character");
        }
        let mut statement =
            Self { pieces: Vec::new(), names: Vec::new(), verb: "", has_user_variable: false };
        let mut offset = 0;
        let mut piece_start = 0;
        let mut end = None;
        let mut bracket_depth = 0_usize;
        while offset < sql.len() {
            let rest = &sql[offset..];
            let Some((mut token, mut length)) = scan_token(rest, dialect) else {
                return reject("a quote or comment in the statement is never closed");
            };
            match (dialect, rest.as_bytes()[0]) {
                (Dialect::Postgres, b'[') => bracket_depth += 1,
                (Dialect::Postgres, b']') => bracket_depth = bracket_depth.saturating_sub(1),
                (Dialect::Postgres, b':')
                    if matches!(token, Token::Name)
                        && ends_with_operand(&sql[..offset], bracket_depth) =>
                {
                    (token, length) = (Token::Other, 1);
                }
                (Dialect::MySql, b'@') => statement.has_user_variable |= length == 1,
                _ => {}
            }
            let mut placeholder = |name| {
                statement.pieces.push(&sql[piece_start..offset]);
                statement.names.push(name);
                piece_start = offset + length;
            };
            match token {
                Token::Blank => {}
                _ if end.is_some() => return reject("give one statement at a time"),
                Token::Semicolon => end = Some(offset),
                Token::Name if is_named => placeholder(&rest[1..length]),
                Token::QuestionMark if !is_named => placeholder(""),
                Token::QuestionMark if dialect == Dialect::Postgres => {}
                Token::Name | Token::QuestionMark | Token::OtherPlaceholder => {
                    return reject(if is_named {
                        "write placeholders as :name"
                    } else {
                        "write placeholders as ?"
                    });
                }
                Token::Directive => {
                    return reject("a comment that the server would run is not allowed");
                }
                Token::Word if statement.verb.is_empty() => statement.verb = &rest[..length],
                Token::Word | Token::Other => {}
            }
            offset += length;
        }
        statement.pieces.push(&sql[piece_start..end.unwrap_or(offset)]);
        Ok(statement)
    }

    /// Every token but white space and comments, with an empty string for each placeholder.
    pub(crate) fn list_tokens(&self, dialect: Dialect) -> Vec<&'a str> {
        let mut tokens = Vec::new();
        for mut rest in self.pieces.iter().copied() {
            while let Some((kind, length)) =
                (!rest.is_empty()).then(|| scan_token(rest, dialect)).flatten()
            {
                tokens.extend((!matches!(kind, Token::Blank)).then(|| &rest[..length]));
                rest = &rest[length..];
            }
            tokens.push("");
        }
        tokens.pop();
        tokens
    }

    /// The text, with `placeholder(n)` in place of the `n`th placeholder.
    pub(crate) fn render(&self, placeholder: impl Fn(usize) -> String) -> String {
        let capacity = self.pieces.iter().map(|piece| piece.len()).sum();
        join_fragments(self.pieces.iter().copied(), capacity, |text, index| {
            *text += &placeholder(index)
        })
    }
}

/// Whether a colon after `text` separates two operands, as in the array slice `a[1:n]` or in
/// `JSON_OBJECT('key':value)`. Outside brackets, a word may be a keyword, as in `LIMIT:input.n`.
fn ends_with_operand(text: &str, bracket_depth: usize) -> bool {
    text.ends_with('\'')
        || (bracket_depth > 0
            && text.ends_with(|c: char| c.is_alphanumeric() || "_)]\"".contains(c)))
}

enum Token {
    /// White space or a comment.
    Blank,
    /// MySQL's `/*! … */`.
    Directive,
    Word,
    Name,
    QuestionMark,
    /// The server's own placeholder syntax, which would conflict with the host's numbering.
    OtherPlaceholder,
    Semicolon,
    Other,
}

/// Returns the first token of `text` and its length. `None` for an unclosed quote or comment.
fn scan_token(text: &str, dialect: Dialect) -> Option<(Token, usize)> {
    use Dialect::{MySql, Postgres, Sqlite};
    let find_line_end =
        || text.find(|c| c == '\n' || (c == '\r' && dialect == Postgres)).unwrap_or(text.len());
    let find_word_end = |from: usize, extra_bytes: &[u8]| {
        let is_word_byte =
            |b: &u8| b.is_ascii_alphanumeric() || !b.is_ascii() || extra_bytes.contains(b);
        from + text.bytes().skip(from).take_while(is_word_byte).count()
    };
    Some(match (text.as_bytes(), dialect) {
        ([b'-', b'-', next, ..], MySql) if *next > b' ' => (Token::Other, 1),
        ([b'-', b'-', ..], _) | ([b'#', ..], MySql) => (Token::Blank, find_line_end()),
        ([b'/', b'*', b'!', ..] | [b'/', b'*', b'M', b'!', ..], MySql) => (Token::Directive, 2),
        ([b'/', b'*', ..], _) => (Token::Blank, measure_comment(text, dialect == Postgres)?),
        ([b'\'' | b'"', ..], _) => (Token::Other, measure_quoted(text, dialect == MySql)?),
        ([b'`', ..], MySql | Sqlite) => (Token::Other, measure_quoted(text, false)?),
        ([b'[', ..], Sqlite) => (Token::Other, text.find(']')? + 1),
        ([b'e' | b'E', b'\'', ..], Postgres) => {
            (Token::Other, 1 + measure_quoted(&text[1..], true)?)
        }
        ([b'$', b'0'..=b'9', ..], Postgres) => (Token::OtherPlaceholder, 1),
        ([b'$', ..], Postgres) if text[find_word_end(1, b"_")..].starts_with('$') => {
            let (tag, body) = text.split_at(find_word_end(1, b"_") + 1);
            (Token::Other, body.find(tag)? + 2 * tag.len())
        }
        ([b':', b':', ..], Postgres) | ([b'@', b'@', ..], MySql) => (Token::Other, 2),
        ([b':', b'a'..=b'z' | b'A'..=b'Z' | b'_', ..], _) => {
            let length = find_word_end(1, b"_.");
            (Token::Name, length + usize::from(text[length..].starts_with('?')))
        }
        // In SQLite these can extend over quotes, which could hide a second statement.
        ([b'$' | b'@' | b'#' | b':', ..], Sqlite) => (Token::OtherPlaceholder, 1),
        ([b'?', ..], _) => (Token::QuestionMark, 1),
        ([b';', ..], _) => (Token::Semicolon, 1),
        ([first, ..], _) if first.is_ascii_whitespace() => (Token::Blank, 1),
        _ if find_word_end(0, b"_") > 0 => (Token::Word, find_word_end(0, b"_$")),
        _ => (Token::Other, 1),
    })
}

/// Returns the length of the quoted token that `text` starts with. `None` if it is unclosed.
fn measure_quoted(text: &str, backslash_escapes: bool) -> Option<usize> {
    let bytes = text.as_bytes();
    let mut offset = 1;
    loop {
        offset += match *bytes.get(offset)? {
            b'\\' if backslash_escapes => 2,
            byte if byte != bytes[0] => 1,
            _ if bytes.get(offset + 1) == Some(&bytes[0]) => 2,
            _ => return Some(offset + 1),
        }
    }
}

/// Returns the length of the block comment that `text` starts with. `None` if it is unclosed.
fn measure_comment(text: &str, allows_nesting: bool) -> Option<usize> {
    let mut depth = 1;
    let mut offset = 2;
    while depth > 0 {
        (depth, offset) = match text.as_bytes().get(offset..offset + 2)? {
            b"*/" => (depth - 1, offset + 2),
            b"/*" if allows_nesting => (depth + 1, offset + 2),
            _ => (depth, offset + 1),
        };
    }
    Some(offset)
}

#[cfg(test)]
mod tests {
    use super::{Dialect::*, *};

    fn list_placeholder_names(sql: &str, dialect: Dialect) -> Vec<&str> {
        Statement::parse_named(sql, dialect).unwrap().names
    }

    #[test]
    fn placeholders_in_quotes_and_comments_are_ignored() {
        assert_eq!(list_placeholder_names(r"SELECT ':a\':b', `:c`, :d.0 # :e", MySql), ["d.0"]);
        assert_eq!(list_placeholder_names("SELECT 1--:a, @x := :b? -- :c", MySql), ["a", "b?"]);
        assert_eq!(
            list_placeholder_names(r"SELECT '\', :a::text, E'''\':b', $x$:c$x$", Postgres),
            ["a"]
        );
        assert_eq!(list_placeholder_names("SELECT /* /* :a */ :b */ data ? :c", Postgres), ["c"]);
        assert_eq!(
            list_placeholder_names("SELECT [:a], 'it''s :b', :größe; -- :d", Sqlite),
            ["größe"]
        );
    }

    #[test]
    fn colon_between_operands_is_not_a_placeholder() {
        assert_eq!(
            list_placeholder_names("SELECT a[1:n], a[lo:hi], a[:x], a[1 : :y] LIMIT:z", Postgres),
            ["x", "y", "z"]
        );
        assert_eq!(
            list_placeholder_names("SELECT JSON_OBJECT('key':value, 'other': :x)", Postgres),
            ["x"]
        );
    }

    #[test]
    fn placeholders_are_rewritten_in_order() {
        let statement =
            Statement::parse_positional("/* ? */ (select ?, '?', ?);", Postgres).unwrap();
        assert_eq!(statement.verb, "select");
        assert_eq!(statement.render(|index| format!("${index}")), "/* ? */ (select $0, '?', $1)");
    }

    #[test]
    fn disguised_second_statement_is_rejected() {
        for (sql, dialect) in [
            ("SELECT 1; COMMIT", Postgres),
            ("SELECT 1 --\r; COMMIT", Postgres),
            (r"SELECT '\'; COMMIT; --'", Sqlite),
            ("SELECT $a(');COMMIT;--')", Sqlite),
            ("SELECT 1 /* /* */; COMMIT; /* */ */", Sqlite),
            ("/*! COMMIT */ -- SELECT", MySql),
            ("/*M! SET STATEMENT a=1 FOR */ SELECT 1", MySql),
            ("SELECT 'open", MySql),
        ] {
            assert!(Statement::parse_named(sql, dialect).is_err(), "{sql}");
        }
    }
}

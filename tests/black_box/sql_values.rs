//! Tests parameter binding in `builtin:sql`, compared with what the database does for a literal.

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};

use crate::harness::{
    accounts::{build_sql_step, format_operation, serve_operations},
    databases::{DatabaseKind, TestDatabase, test_on_databases},
    *,
};

const RANDOM_ROW_COUNT: usize = 12;
/// Strings that a binding could mistake for a value of another type.
const AMBIGUOUS_STRINGS: [&str; 10] = [
    "",
    "null",
    "123",
    "10.50",
    r"\x41",
    r"\xff00",
    r#"{"$hex":"ff"}"#,
    "2024-02-29T01:02:03Z",
    " it's \"李\" 😀 ",
    "'; -- :input $1 ?",
];

/// Generates literals of each column type, from a seed.
struct LiteralGenerator {
    kind: DatabaseKind,
    rng: StdRng,
}

type GenerateLiteral = fn(&mut LiteralGenerator) -> String;
/// A column type, its edge-case literals separated by `|`, and a generator of random literals.
type ColumnType = (&'static str, &'static str, Option<GenerateLiteral>);

impl LiteralGenerator {
    /// Formats `text` as a string literal in the dialect of `self.kind`.
    fn quote_string(&self, text: &str) -> String {
        let backslash = if matches!(self.kind, DatabaseKind::MySql | DatabaseKind::MariaDb) {
            r"\\"
        } else {
            r"\"
        };
        format!("'{}'", text.replace('\\', backslash).replace('\'', "''"))
    }

    /// Returns an unquoted string: usually one of `AMBIGUOUS_STRINGS`, otherwise random characters.
    fn generate_string(&mut self) -> String {
        if self.rng.random_bool(0.7) {
            return (*AMBIGUOUS_STRINGS.choose(&mut self.rng).unwrap()).into();
        }
        let alphabet: Vec<_> = "aZ09 \\x'\"{}[],\né李😀".chars().collect();
        (0..self.rng.random_range(1..12)).map(|_| alphabet.choose(&mut self.rng).unwrap()).collect()
    }

    /// Returns a random string as a quoted SQL literal.
    fn generate_text(&mut self) -> String {
        let text = self.generate_string();
        self.quote_string(&text)
    }

    /// Returns a random binary string as an SQL literal.
    fn generate_bytes(&mut self) -> String {
        let bytes = match self.rng.random() {
            true => self.generate_string().into_bytes(),
            false => self.rng.random::<[u8; 16]>().into(),
        };
        match self.kind {
            DatabaseKind::Postgres => format!(r"'\x{}'", hex::encode(bytes)),
            _ => format!("X'{}'", hex::encode(bytes)),
        }
    }

    /// Returns a random JSON document as an SQL string literal.
    fn generate_json(&mut self) -> String {
        let text = self.generate_string();
        let number = self.rng.random::<i32>();
        let documents = [json!(text), json!(number), json!([text, null]), json!({ text: number })];
        let document = documents.choose(&mut self.rng).unwrap().to_string();
        self.quote_string(&document)
    }

    /// Returns a 64-bit integer of random magnitude as an SQL literal.
    fn generate_integer(&mut self) -> String {
        (self.rng.random::<i64>() >> self.rng.random_range(0..63)).to_string()
    }

    /// Returns a random number with 4 decimal places as an SQL literal.
    fn generate_decimal(&mut self) -> String {
        format!("{}.{:04}", self.generate_integer(), self.rng.random_range(0..10_000))
    }

    /// Returns a random number in the range of `f64` as an SQL literal with an exponent.
    fn generate_double(&mut self) -> String {
        format!("{:.17}e{}", self.rng.random_range(-9.0..9.0), self.rng.random_range(-300..300))
    }

    /// Returns a random number in the range of `f32` as an SQL literal with an exponent.
    fn generate_float(&mut self) -> String {
        format!("{:.9}e{}", self.rng.random_range(-9.0..9.0), self.rng.random_range(-36..36))
    }

    /// Returns a random time with microseconds and no time zone as an SQL literal.
    fn generate_timestamp(&mut self) -> String {
        let microseconds = self.rng.random_range(86_400_000_000..2_000_000_000_000_000);
        let time = jiff::Timestamp::from_microsecond(microseconds).unwrap();
        format!("'{}'", time.to_string().replace('T', " ").trim_end_matches('Z'))
    }
}

const INTEGER_EDGES: &str = "-9223372036854775808|9223372036854775807|0";
const DOUBLE_EDGES: &str = "1.7976931348623157e308|2.2250738585072014e-308|0.1|5.0|1e-35|1e15";
const JSON_EDGES: &str = r#"'null'|'true'|'"5"'|'""'|'1.50'|'{"$hex":"ff"}'|'["ff"]'"#;

const SQLITE_TYPES: &[ColumnType] = &[
    ("INTEGER", INTEGER_EDGES, Some(LiteralGenerator::generate_integer)),
    ("REAL", DOUBLE_EDGES, Some(LiteralGenerator::generate_double)),
    ("NUMERIC", "10.50|'text'|X'00'", Some(LiteralGenerator::generate_decimal)),
    ("TEXT", "X'ff'", Some(LiteralGenerator::generate_text)),
    ("BLOB", "X''|'text'", Some(LiteralGenerator::generate_bytes)),
    ("", "5|5.0|'5'|X'35'|0.1|0.30000000000000004", Some(LiteralGenerator::generate_double)),
    ("DATETIME", "0", Some(LiteralGenerator::generate_timestamp)),
    ("BOOLEAN", "true|false", None),
    ("JSON", JSON_EDGES, Some(LiteralGenerator::generate_json)),
];

const MYSQL_TYPES: &[ColumnType] = &[
    ("BOOLEAN", "true|-128", None),
    ("TINYINT UNSIGNED", "255", None),
    ("SMALLINT", "-32768", None),
    ("MEDIUMINT", "-8388608", None),
    ("INT(8) ZEROFILL", "42|4294967295", None),
    ("BIGINT", INTEGER_EDGES, Some(LiteralGenerator::generate_integer)),
    ("BIGINT UNSIGNED", "18446744073709551615", None),
    (
        "DECIMAL(65, 30)",
        "0.000000000000000000000000000001",
        Some(LiteralGenerator::generate_decimal),
    ),
    ("DECIMAL(8, 2) ZEROFILL", "10.50", None),
    ("FLOAT", "3.402823466e38|0.1", Some(LiteralGenerator::generate_float)),
    ("DOUBLE", DOUBLE_EDGES, Some(LiteralGenerator::generate_double)),
    ("BIT(1)", "0|1", None),
    ("BIT(64)", "49|18446744073709551615", None),
    ("YEAR", "0|1901|2155", None),
    ("DATE", "'0000-00-00'|'2024-00-00'|'0001-01-01'|'9999-12-31'", None),
    ("TIME(6)", "'-838:59:59'|'00:00:00'|'-00:00:00.5'|'25:00:00.000001'", None),
    ("DATETIME(6)", "'0000-00-00'|'2024-02-29'", Some(LiteralGenerator::generate_timestamp)),
    ("TIMESTAMP(6) NULL", "'0000-00-00'|'2024-02-29'", Some(LiteralGenerator::generate_timestamp)),
    ("CHAR(40)", "''", Some(LiteralGenerator::generate_text)),
    ("VARCHAR(40) COLLATE utf8mb4_bin", "''", Some(LiteralGenerator::generate_text)),
    ("VARCHAR(40) CHARACTER SET latin1", "'größe'", None),
    ("TEXT", "''", Some(LiteralGenerator::generate_text)),
    ("BINARY(40)", "''", Some(LiteralGenerator::generate_bytes)),
    ("VARBINARY(40)", "''", Some(LiteralGenerator::generate_bytes)),
    ("BLOB", "X'00'", Some(LiteralGenerator::generate_bytes)),
    ("ENUM('2', '1', '')", "'1'|'2'|''", None),
    ("SET('a', 'b')", "''|'a,b'", None),
    ("JSON", JSON_EDGES, Some(LiteralGenerator::generate_json)),
    ("GEOMETRY", "POINT(0, 0)|ST_GeomFromText('LINESTRING(0 0, 1.5 2)')", None),
];

const MARIADB_TYPES: &[ColumnType] = &[
    ("DECIMAL(65, 38)", "1.00000000000000000000000000000000000001|0.1", None),
    ("UUID", "'123e4567-e89b-12d3-a456-426614174000'", None),
    ("INET6", "'2001:db8::1'", None),
];

const POSTGRES_DEFINITIONS: &str = r#"CREATE SCHEMA other;
    CREATE TYPE other."Bill State" AS ENUM ('open', 'paid');
    CREATE TYPE pair AS (amount numeric, note text);
    CREATE DOMAIN code AS varchar(3)"#;

const POSTGRES_TYPES: &[ColumnType] = &[
    ("bool", "true|false", None),
    ("int2", "-32768", None),
    ("int4", "2147483647", None),
    ("int8", INTEGER_EDGES, Some(LiteralGenerator::generate_integer)),
    ("numeric", "'NaN'|'-Infinity'|0.000|1e100|1e-100", Some(LiteralGenerator::generate_decimal)),
    ("float4", "'NaN'|'Infinity'|3.4028235e38", Some(LiteralGenerator::generate_float)),
    ("float8", DOUBLE_EDGES, Some(LiteralGenerator::generate_double)),
    ("money", "10.50|-1234567.89", None),
    ("text", "''", Some(LiteralGenerator::generate_text)),
    ("varchar(40)", "''", Some(LiteralGenerator::generate_text)),
    ("char(40)", "''", Some(LiteralGenerator::generate_text)),
    ("\"char\"", "'x'", None),
    ("name", "'x y'", None),
    ("bytea", r"''|'\x00'|'\x5c'", Some(LiteralGenerator::generate_bytes)),
    ("bit(4)", "B'0101'", None),
    ("varbit", "B''|B'101'", None),
    ("date", "'infinity'|'0044-03-15 BC'|'10000-01-01'|'0001-01-01'|'9999-12-31'", None),
    ("time", "'24:00:00'|'00:00:00.000001'", None),
    ("timetz", "'01:02:03+08'", None),
    (
        "timestamp",
        "'-infinity'|'0001-12-31 23:59:59 BC'",
        Some(LiteralGenerator::generate_timestamp),
    ),
    ("timestamptz", "'infinity'|'2024-02-29 01:00+08'", Some(LiteralGenerator::generate_timestamp)),
    ("interval", "'1 year -2 days 03:04:05.000006'", None),
    ("uuid", "'123e4567-e89b-12d3-a456-426614174000'", None),
    ("json", JSON_EDGES, Some(LiteralGenerator::generate_json)),
    ("jsonb", JSON_EDGES, Some(LiteralGenerator::generate_json)),
    ("jsonpath", "'$.a[0]'", None),
    ("xml", "'<a b=\"1\">é</a>'", None),
    ("inet", "'192.0.2.1'|'2001:db8::1/64'", None),
    ("cidr", "'192.0.2.0/24'", None),
    ("macaddr", "'08:00:2b:01:02:03'", None),
    ("point", "'(0.1,1e300)'", None),
    ("polygon", "'((0,0),(1,1),(1,0))'", None),
    ("tsvector", "'a:1 fat:2'", None),
    ("oid", "4294967295", None),
    ("regclass", "'pg_type'", None),
    ("pg_lsn", "'16/B374D848'", None),
    ("int4range", "'empty'|'[1,5)'", None),
    ("tstzrange", "'[2024-01-01,)'", None),
    ("int4[]", "'{}'|'{{1,NULL},{3,4}}'|'[0:1]={1,2}'", None),
    ("char(3)[]", r#"'{USD,"a,b",NULL}'"#, None),
    (r#"other."Bill State""#, "'paid'", None),
    (r#"other."Bill State"[]"#, "'{open,paid}'", None),
    ("pair", r#"'(10.50,"a b")'|'(,)'"#, None),
    ("code", "'USD'", None),
];

test_on_databases!(returned_value_round_trips_as_parameter, Sqlite);
async fn returned_value_round_trips_as_parameter(db: &TestDatabase) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut generator = LiteralGenerator { kind: db.kind, rng: StdRng::seed_from_u64(seed) };
    let (column_types, session_setup_sql, exact_form) = match db.kind {
        DatabaseKind::Sqlite => (SQLITE_TYPES.to_vec(), "", "quote(v)"),
        DatabaseKind::Postgres => (POSTGRES_TYPES.to_vec(), "", "format('%L', v)"),
        DatabaseKind::MySql => (MYSQL_TYPES.to_vec(), "SET sql_mode = '';", "HEX(CONCAT(v))"),
        DatabaseKind::MariaDb => ([MYSQL_TYPES, MARIADB_TYPES].concat(), "", "HEX(CONCAT(v))"),
    };
    if db.kind == DatabaseKind::Postgres {
        db.query(POSTGRES_DEFINITIONS).await;
    }
    let mut script = session_setup_sql.to_owned();
    let mut operations = String::new();
    for (index, (name, edge_cases, generate)) in column_types.iter().enumerate() {
        let mut literals: Vec<String> =
            edge_cases.split('|').chain(["NULL"]).map(Into::into).collect();
        // MySQL's default `sql_mode` rejects dates with zero fields.
        literals.retain(|literal| db.kind != DatabaseKind::MySql || !literal.contains("-00-00"));
        literals.extend(
            generate
                .iter()
                .flat_map(|function| [function; RANDOM_ROW_COUNT])
                .map(|function| function(&mut generator)),
        );
        let rows = literals.iter().enumerate().map(|(id, literal)| format!("({id}, {literal})"));
        script += &format!(
            "CREATE TABLE t{index} (id INT, v {name}); INSERT INTO t{index} VALUES {};",
            rows.collect::<Vec<_>>().join(", ")
        );
        let select = format!("SELECT v FROM t{index} ORDER BY id");
        let mut statements = vec![json!({ "sql": select, "returns": "rows" })];
        statements.extend((0..literals.len()).map(|id| {
            json!(format!("INSERT INTO t{index} VALUES (100 + {id}, :output.rows.{id}.v)"))
        }));
        operations += &format_operation(&format!("copy{index}"), &statements, &[]);
    }
    db.query(&script).await;
    let server = serve_operations(db, &operations).await;

    let mut failures = Vec::new();
    for (index, (name, ..)) in column_types.iter().enumerate() {
        let transaction = run_operation(&server, &format!("copy{index}"), json!({})).await;
        let exact_form = if *name == "FLOAT" { "CONCAT(v + 0e0)" } else { exact_form };
        let rows = db.query(&format!("SELECT {exact_form} FROM t{index} ORDER BY id")).await;
        let (originals, copies) = rows.split_at(rows.len() / 2);
        if transaction["state"] != "committed" {
            failures.push(format!("{name}: {}", transaction["steps"][0]["last_error"]));
        } else if originals != copies {
            failures.push(format!("{name}: {originals:?} became {copies:?}"));
        }
    }
    assert!(failures.is_empty(), "SEED={seed}\n{}", failures.join("\n"));
}

/// Runs `operation` with `input` as a one-step saga, and returns the transaction's view.
async fn run_operation(server: &Server, operation: &str, input: Value) -> Value {
    let steps = [build_sql_step(operation, "saga", input)];
    server.run_transaction(json!({ "steps": steps, "timeout_seconds": 20 })).await
}

/// Returns SQL expressions that are valid on `kind`. The placeholder `#` stands for an integer from
/// 1 to 9, `%%` for a fraction and `~` for a string.
fn list_expressions(kind: DatabaseKind) -> Vec<&'static str> {
    let portable = [
        "substr('abcdefghij', #, #)",
        "(SELECT count(*) FROM (SELECT id FROM item ORDER BY id LIMIT # OFFSET #) page)",
        "(SELECT count(*) FROM item WHERE price - 1 >= %%)",
        "(SELECT count(*) FROM item WHERE price BETWEEN 0 AND %%)",
        "(SELECT count(*) FROM item WHERE name = ~ OR id IN (#, #))",
        "(SELECT CASE WHEN sum(price) > %% THEN 1 ELSE 0 END FROM item)",
        "(SELECT count(*) FROM (SELECT price * 2 AS total FROM item) doubled WHERE total > %%)",
        "CASE WHEN coalesce(%%, 0) > 25 THEN 'high' ELSE 'low' END",
        "CASE WHEN ~ IS NULL THEN 1 ELSE 0 END",
        "concat(~, #)",
        "replace(~, 'a', ~)",
    ];
    let specific: &[_] = match kind {
        DatabaseKind::Sqlite => {
            &["typeof(%%)", "max(%%, 25)", "json_object('key', ~, 'amount', %%)"]
        }
        DatabaseKind::Postgres => &[
            "date '2024-02-28' + #",
            "make_interval(days => #)",
            "round(%%, #)",
            "repeat(~, #)",
            "jsonb_build_object('key', ~, 'amount', %%)",
            "'[0,1,2,3,4,5,6,7,8,9]'::jsonb -> #",
            "(SELECT (ARRAY[#, 2, 3])[1:id] FROM item WHERE id = 2)",
            "(SELECT count(*) FROM (SELECT id / # FROM item GROUP BY id / #) buckets)",
            "(SELECT count(*) FROM (SELECT name || ~ FROM item GROUP BY name || ~) names)",
        ],
        _ => &[
            "DATE '2024-02-28' + INTERVAL # DAY",
            "repeat(~, #)",
            "JSON_OBJECT('key', ~, 'count', #)",
            "CAST(%% * 3 AS DECIMAL(20, 2))",
        ],
    };
    [&portable, specific].concat()
}

test_on_databases!(bound_number_or_string_matches_literal_in_expressions, Sqlite);
async fn bound_number_or_string_matches_literal_in_expressions(db: &TestDatabase) {
    let seed = std::env::var("SEED").map_or(1, |seed| seed.parse().unwrap());
    let mut generator = LiteralGenerator { kind: db.kind, rng: StdRng::seed_from_u64(seed) };
    let items: Vec<_> = (1..=20).map(|id| format!("({id}, {}.25, '{id}')", 3 * id)).collect();
    db.query("CREATE TABLE item (id INT, price DECIMAL(10, 2), name VARCHAR(40))").await;
    db.query(&format!("INSERT INTO item VALUES {}", items.join(", "))).await;
    let text_type = if matches!(db.kind, DatabaseKind::Sqlite | DatabaseKind::Postgres) {
        "TEXT"
    } else {
        "CHAR"
    };
    let render = |expression: &str, [integer, fraction, string]: [&str; 3]| {
        let expression = expression.replace('#', integer).replace("%%", fraction);
        format!("SELECT CAST({} AS {text_type}) AS v", expression.replace('~', string))
    };
    let expressions = list_expressions(db.kind);
    let operations = expressions.iter().enumerate().map(|(index, expression)| {
        let sql = render(expression, [":input.integer", ":input.fraction", ":input.string"]);
        format_operation(&format!("e{index}"), &[json!({ "sql": sql, "returns": "rows" })], &[])
    });
    let server = serve_operations(db, &operations.collect::<String>()).await;

    let mut failures = Vec::new();
    for (index, expression) in expressions.iter().enumerate().flat_map(|case| [case; 3]) {
        let integer = generator.rng.random_range(1..10).to_string();
        let fraction =
            format!("{}.{}0", generator.rng.random_range(1..60), generator.rng.random_range(0..10));
        let string = generator.generate_string();
        let expected = db
            .query(&render(expression, [&integer, &fraction, &generator.quote_string(&string)]))
            .await;
        // Substitute the numbers as text, because `json!` would drop the fraction's trailing zero.
        let input = json!({ "integer": "INTEGER", "fraction": "FRACTION", "string": string });
        let request = json!({ "wait_seconds": 60, "steps": [build_sql_step(&format!("e{index}"), "saga", input)] });
        let request =
            request.to_string().replace("\"INTEGER\"", &integer).replace("\"FRACTION\"", &fraction);
        let step = server.post("/v1/transactions", request).await.expect_ok()["steps"][0].take();
        if step["output"]["rows"][0]["v"] != expected[0] {
            failures.push(format!("{expression} with {integer}, {fraction}, {string:?}: expected {expected:?}, found {step}"));
        }
    }
    assert!(failures.is_empty(), "SEED={seed}\n{}", failures.join("\n"));
}

test_on_databases!(compensation_finds_row_by_returned_key, Sqlite);
async fn compensation_finds_row_by_returned_key(db: &TestDatabase) {
    let (binary_type, key) = match db.kind {
        DatabaseKind::Postgres => ("bytea", r"'\x5c783431'"),
        DatabaseKind::Sqlite => ("BLOB", "X'00ff102030405060708090a0b0c0d0e0'"),
        _ => ("BINARY(16)", "X'00ff102030405060708090a0b0c0d0e0'"),
    };
    db.query(&format!("CREATE TABLE made (id {binary_type} PRIMARY KEY, at TIMESTAMP, note TEXT)"))
        .await;
    let statements = [
        json!(format!("INSERT INTO made VALUES ({key}, :input.at, :input.at)")),
        json!({ "sql": "SELECT id, at FROM made WHERE note = :input.at", "rows": 1, "returns": "made" }),
    ];
    let compensate_statement =
        json!("DELETE FROM made WHERE id = :output.made.id AND at = :output.made.at");
    let server =
        serve_operations(db, &format_operation("make", &statements, &[compensate_statement])).await;
    let timestamp = if db.kind == DatabaseKind::Postgres {
        "2024-02-29T01:02:03"
    } else {
        "2024-02-29T01:02:03Z"
    };
    let steps = [build_sql_step("make", "saga", json!({ "at": timestamp }))];
    let prepared =
        server.run_transaction(json!({ "id": "t", "commit": "manual", "steps": steps })).await;
    assert_eq!(prepared["state"], "prepared", "{prepared}");
    assert_eq!(db.query("SELECT note FROM made").await, [timestamp]);
    server.send_decision("t", "rollback").await.expect_ok();
    assert_eq!(server.wait_until_finished("t").await["state"], "rolled_back");
    assert_eq!(db.query("SELECT note FROM made").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: set ASSENT_TEST_POSTGRES_URL, as .ci/run does"]
async fn string_binds_as_enum_or_uuid_and_is_never_truncated() {
    let db = TestDatabase::create(DatabaseKind::Postgres).await;
    let id = uuid::Uuid::now_v7().to_string();
    db.query(&format!(
        "CREATE TYPE state AS ENUM ('open', 'paid'); CREATE DOMAIN code AS char(3);
         CREATE TABLE bill (id uuid, state state, currency code);
         INSERT INTO bill VALUES ('{id}', 'open', 'USD')"
    ))
    .await;
    let update =
        "UPDATE bill SET state = :input.state, currency = :input.currency WHERE id = :input.id";
    let server = serve_operations(&db, &format_operation("pay", &[json!(update)], &[])).await;
    for (currency, expected) in [("EUR", "committed"), ("GBPX", "rolled_back")] {
        let input = json!({ "id": id, "state": "paid", "currency": currency });
        let transaction = run_operation(&server, "pay", input).await;
        assert_eq!(transaction["state"], expected, "{transaction}");
    }
    assert_eq!(db.query("SELECT state, currency FROM bill").await, ["paid EUR"]);
    db.remove().await;
}

test_on_databases!(changed_column_type_takes_effect_despite_statement_cache);
async fn changed_column_type_takes_effect_despite_statement_cache(db: &TestDatabase) {
    db.query("CREATE TABLE part (id INT, code INT)").await;
    let statements = [
        json!("INSERT INTO part VALUES (:input.id, :input.code)"),
        json!({ "sql": "SELECT code FROM part WHERE id = :input.id", "rows": 1, "returns": "part" }),
    ];
    let server = serve_operations(db, &format_operation("store", &statements, &[])).await;
    // Enough for every pooled connection to have cached the statements.
    for id in 0..10 {
        run_operation(&server, "store", json!({ "id": id, "code": "7" })).await;
    }
    let change = if db.kind == DatabaseKind::Postgres { "ALTER code TYPE" } else { "MODIFY code" };
    db.query(&format!("ALTER TABLE part {change} VARCHAR(8)")).await;
    for (id, code) in [(10, "007"), (11, "A-1")] {
        let transaction = run_operation(&server, "store", json!({ "id": id, "code": code })).await;
        assert_eq!(transaction["steps"][0]["output"]["part"]["code"], code, "{transaction}");
    }
    assert_eq!(db.query("SELECT code FROM part WHERE id >= 10 ORDER BY id").await, ["007", "A-1"]);
}

test_on_databases!(trigger_error_is_refusal, Sqlite);
async fn trigger_error_is_refusal(db: &TestDatabase) {
    db.query("CREATE TABLE payment (amount INT)").await;
    db.query(match db.kind {
        DatabaseKind::Postgres => {
            "CREATE FUNCTION veto() RETURNS trigger LANGUAGE plpgsql
               AS $$ BEGIN RAISE 'over the limit' USING ERRCODE = 'LIM01'; END $$;
             CREATE CONSTRAINT TRIGGER veto AFTER INSERT ON payment INITIALLY DEFERRED
               FOR EACH ROW EXECUTE FUNCTION veto()"
        }
        DatabaseKind::Sqlite => {
            "CREATE TRIGGER veto BEFORE INSERT ON payment
             BEGIN SELECT RAISE(ROLLBACK, 'over the limit'); END"
        }
        _ => {
            "CREATE TRIGGER veto BEFORE INSERT ON payment FOR EACH ROW
             SIGNAL SQLSTATE 'LIM01' SET MESSAGE_TEXT = 'over the limit', MYSQL_ERRNO = 5001"
        }
    })
    .await;
    let operation = format_operation("pay", &[json!("INSERT INTO payment VALUES (5)")], &[]);
    let transaction =
        run_operation(&serve_operations(db, &operation).await, "pay", json!({})).await;
    assert_eq!(transaction["state"], "rolled_back", "{transaction}");
    assert_contains(&transaction["steps"][0]["last_error"], "over the limit");
    assert_eq!(db.query("SELECT * FROM payment").await, [""; 0]);
}

#[tokio::test]
#[ignore = "needs MySQL and MariaDB: set ASSENT_TEST_…_URL, as .ci/run does"]
async fn write_to_non_transactional_table_is_refused() {
    for kind in [DatabaseKind::MySql, DatabaseKind::MariaDb] {
        let db = TestDatabase::create(kind).await;
        db.query(
            "CREATE TABLE legacy (amount INT) ENGINE = MyISAM; CREATE TABLE total (amount INT)",
        )
        .await;
        let refusing_statement = json!({ "sql": "SELECT 1", "rows": 0 });
        let operations = format_operation(
            "write",
            &[json!("INSERT INTO `legacy` VALUES (5)"), refusing_statement],
            &[],
        ) + &format_operation(
            "read",
            &[json!("INSERT INTO total SELECT count(*) FROM legacy")],
            &[],
        );
        let server = serve_operations(&db, &operations).await;
        let transaction = run_operation(&server, "write", json!({})).await;
        assert_eq!(db.query("SELECT * FROM legacy").await, [""; 0]);
        assert_contains(
            &transaction["steps"][0]["last_error"],
            "ALTER TABLE legacy ENGINE = InnoDB",
        );
        assert_eq!(run_operation(&server, "read", json!({})).await["state"], "committed");
        db.remove().await;
    }
}

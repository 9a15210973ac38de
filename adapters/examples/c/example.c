// An Assent adapter that posts each phase of a step to an HTTP service.
//
// An export owns its arguments and must free them. The bindings free what it returns, so every
// returned string and list has to come from `malloc`.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define JSMN_STATIC
#define JSMN_PARENT_LINKS
#include <jsmn.h>

#include "adapter.h"

typedef adapter_string_t text;
typedef assent_adapter_types_call_t call_t;
typedef assent_adapter_types_outcome_t outcome_t;
typedef assent_adapter_types_resolution_t resolution_t;
typedef assent_adapter_http_response_t response_t;
typedef assent_adapter_http_failure_t failure_t;

#define LITERAL(characters) ((text){(uint8_t *)(characters), sizeof(characters) - 1})
#define COUNT(array) (sizeof(array) / sizeof((array)[0]))

// Traps if memory is exhausted. That is safe: the host records a trap as the outcome `unknown`.
static void *allocate(size_t size) {
  void *memory = malloc(size);
  if (memory == nullptr) {
    abort();
  }
  return memory;
}

static void *duplicate_bytes(const void *source, size_t size) {
  return memcpy(allocate(size), source, size);
}

// Returns the concatenation of the `count` strings in `parts`. The caller frees it.
static text join_text(const text *parts, size_t count) {
  size_t length = 0;
  for (size_t i = 0; i < count; i++) {
    length += parts[i].len;
  }
  text joined = {length > 0 ? allocate(length) : nullptr, 0};
  for (size_t i = 0; i < count && joined.len < length; i++) {
    memcpy(joined.ptr + joined.len, parts[i].ptr, parts[i].len);
    joined.len += parts[i].len;
  }
  return joined;
}

static text copy_text(text original) { return join_text(&original, 1); }

// Whether `string` starts with `prefix` and is longer than it.
static bool has_proper_prefix(text string, text prefix) {
  return string.len > prefix.len && memcmp(string.ptr, prefix.ptr, prefix.len) == 0;
}

static bool equals(text left, text right) {
  return left.len == right.len && memcmp(left.ptr, right.ptr, left.len) == 0;
}

// Returns the JSON text of the top-level member `name`, pointing into `json`. Empty if there is
// none.
static text find_member(text json, text name) {
  text member = LITERAL("");
  jsmn_parser parser;
  jsmn_init(&parser);
  int count = jsmn_parse(&parser, (const char *)json.ptr, json.len, nullptr, 0);
  if (count <= 0) {
    return member;
  }
  jsmntok_t *tokens = allocate(count * sizeof *tokens);
  jsmn_init(&parser);
  bool is_object = jsmn_parse(&parser, (const char *)json.ptr, json.len, tokens, count) == count &&
                   tokens[0].type == JSMN_OBJECT;
  for (int i = 1; is_object && i + 1 < count; i++) {
    jsmntok_t key = tokens[i];
    jsmntok_t value = tokens[i + 1];
    if (key.parent == 0 && equals((text){json.ptr + key.start, key.end - key.start}, name)) {
      int quote = value.type == JSMN_STRING ? 1 : 0;
      member = (text){json.ptr + value.start - quote, value.end - value.start + 2 * quote};
    }
  }
  free(tokens);
  return member;
}

static text strip_quotes(text value) {
  return value.len >= 2 && value.ptr[0] == '"' ? (text){value.ptr + 1, value.len - 2} : value;
}

static text get_url_setting(text settings) {
  return strip_quotes(find_member(settings, LITERAL("url")));
}

static bool is_http_url(text url) {
  // jsmn leaves escapes undecoded, and no valid URL needs one.
  return (has_proper_prefix(url, LITERAL("http://")) ||
          has_proper_prefix(url, LITERAL("https://"))) &&
         memchr(url.ptr, '\\', url.len) == nullptr;
}

// Returns `{url}/{operation}/{phase}{suffix}`.
static text build_url(const call_t *call, assent_adapter_types_phase_t phase, text suffix) {
  text names[] = {LITERAL("/prepare"), LITERAL("/commit"), LITERAL("/compensate")};
  text base = call->endpoint_url.is_some ? call->endpoint_url.val : get_url_setting(call->settings);
  while (base.len > 0 && base.ptr[base.len - 1] == '/') {
    base.len--;
  }
  text separator = call->operation.len > 0 ? LITERAL("/") : LITERAL("");
  text parts[] = {base, separator, call->operation, names[phase], suffix};
  return join_text(parts, COUNT(parts));
}

// Returns `HTTP {status}: {body}` in ASCII. The caller frees it.
static text format_reason(uint16_t status, text body) {
  char prefix[sizeof "HTTP 65535: "];
  size_t length = snprintf(prefix, sizeof prefix, "HTTP %d: ", status);
  text parts[] = {{(uint8_t *)prefix, length}, body};
  text reason = join_text(parts, COUNT(parts));
  // Returning invalid UTF-8 traps, which would turn a refusal into `unknown`.
  for (size_t i = 0; i < reason.len; i++) {
    if (reason.ptr[i] > 0x7f) {
      reason.ptr[i] = '?';
    }
  }
  return reason;
}

// Returns the body without a byte order mark or leading white space.
static text trim_body(const response_t *response) {
  text body = {response->body.ptr, response->body.len};
  if (has_proper_prefix(body, LITERAL("\xef\xbb\xbf"))) {
    body = (text){body.ptr + 3, body.len - 3};
  }
  while (body.len > 0 && body.ptr[0] <= ' ') {
    body = (text){body.ptr + 1, body.len - 1};
  }
  return body;
}

// Whether the member `name` of `body` has a value that is not null, false, zero or empty.
static bool is_set(text body, text name) {
  text value = strip_quotes(find_member(body, name));
  text empty_values[] = {LITERAL(""),  LITERAL("null"), LITERAL("false"),
                         LITERAL("0"), LITERAL("[]"),   LITERAL("{}")};
  for (size_t i = 0; i < COUNT(empty_values); i++) {
    if (equals(value, empty_values[i])) {
      return false;
    }
  }
  return true;
}

// Whether `body` contradicts a success status. Adapt this to the service's own conventions.
static bool reports_failure(text body) {
  text code = strip_quotes(find_member(body, LITERAL("code")));
  bool has_error_code = find_member(body, LITERAL("msg")).len > 0 &&
                        is_set(body, LITERAL("code")) && !equals(code, LITERAL("200"));
  // Markup is a sign-on page or a SOAP fault.
  return has_proper_prefix(body, LITERAL("<")) || has_error_code ||
         is_set(body, LITERAL("error")) || is_set(body, LITERAL("errors")) ||
         equals(find_member(body, LITERAL("success")), LITERAL("false"));
}

// Returns the output for a success. A body that is not a JSON object or array, such as `Created`,
// gives `null`.
static text copy_output(text body) {
  bool is_json = has_proper_prefix(body, LITERAL("{")) || has_proper_prefix(body, LITERAL("["));
  return copy_text(is_json ? body : LITERAL("null"));
}

// Converts the `response` to a phase's request into its outcome.
static outcome_t interpret_response(const response_t *response) {
  uint16_t status = response->status;
  text body = trim_body(response);
  // A 202 is not finished, and a 207 may list failures.
  if (status / 100 == 2 && status != 202 && status != 207 && !reports_failure(body)) {
    return (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_APPLIED, {.applied = copy_output(body)}};
  }
  text reason = format_reason(status, body);
  switch (status) {
  case 409:
  case 422:
    return (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_REFUSED, {.refused = reason}};
  case 401:
  case 403:
  case 404:
  case 425:
  case 429:
    return (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_RETRY, {.retry = {.reason = reason}}};
  default:
    // Even a 503 may come from a proxy that has already forwarded the request.
    return (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_UNKNOWN, {.unknown = reason}};
  }
}

// Converts the `response` to a status lookup into a resolution.
static resolution_t interpret_status_response(const response_t *response) {
  uint16_t status = response->status;
  text body = trim_body(response);
  text applied = find_member(body, LITERAL("applied"));
  if (status == 200 && equals(applied, LITERAL("true"))) {
    text output = find_member(body, LITERAL("output"));
    return (resolution_t){ASSENT_ADAPTER_TYPES_RESOLUTION_APPLIED,
                          {.applied = copy_text(output.len > 0 ? output : LITERAL("null"))}};
  }
  if (status == 200 && equals(applied, LITERAL("false"))) {
    return (resolution_t){.tag = ASSENT_ADAPTER_TYPES_RESOLUTION_NOT_APPLIED};
  }
  text reason = format_reason(status, body);
  if (status == 401 || status == 403 || status == 429 || (status >= 500 && status != 501)) {
    return (resolution_t){ASSENT_ADAPTER_TYPES_RESOLUTION_RETRY, {.retry = {.reason = reason}}};
  }
  // A 404 may mean that the route is missing, so it is not proof of "not applied".
  return (resolution_t){ASSENT_ADAPTER_TYPES_RESOLUTION_CANNOT_TELL, {.cannot_tell = reason}};
}

static text copy_reason(const failure_t *failure) {
  bool is_unsent = failure->tag == ASSENT_ADAPTER_HTTP_FAILURE_NOT_SENT;
  return copy_text(is_unsent ? failure->val.not_sent : failure->val.maybe_sent);
}

// Posts the input of `phase` or, if `is_lookup`, gets its status. Fills `response` and returns
// true, or fills `failure`.
static bool send_request(const call_t *call, assent_adapter_types_phase_t phase, bool is_lookup,
                         response_t *response, failure_t *failure) {
  adapter_tuple2_string_string_t headers[] = {
      {LITERAL("Cache-Control"), LITERAL("no-cache")},
      {LITERAL("Content-Type"), LITERAL("application/json")},
      {LITERAL("Idempotency-Key"), call->idempotency_key},
      {LITERAL("traceparent"), call->traceparent},
  };
  assent_adapter_http_request_t request = {
      .method = is_lookup ? LITERAL("GET") : LITERAL("POST"),
      .url = build_url(call, phase, is_lookup ? LITERAL("/status") : LITERAL("")),
      .headers = {headers, COUNT(headers)},
      .body = {call->input.ptr, is_lookup ? 0 : call->input.len},
  };
  bool has_response = assent_adapter_http_send(&request, response, failure);
  adapter_string_free(&request.url);
  return has_response;
}

// Sends the request for `phase` and returns its outcome. Frees `call`.
static outcome_t perform_phase(call_t *call, assent_adapter_types_phase_t phase) {
  response_t response;
  failure_t failure;
  outcome_t outcome;
  if (equals(call->operation, LITERAL(".")) || equals(call->operation, LITERAL(".."))) {
    text reason = copy_text(LITERAL("the operations \".\" and \"..\" cannot be path segments"));
    outcome = (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_REFUSED, {.refused = reason}};
  } else if (send_request(call, phase, false, &response, &failure)) {
    outcome = interpret_response(&response);
    assent_adapter_http_response_free(&response);
  } else {
    text reason = copy_reason(&failure);
    outcome = failure.tag == ASSENT_ADAPTER_HTTP_FAILURE_NOT_SENT
                  ? (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_RETRY, {.retry = {.reason = reason}}}
                  : (outcome_t){ASSENT_ADAPTER_TYPES_OUTCOME_UNKNOWN, {.unknown = reason}};
    assent_adapter_http_failure_free(&failure);
  }
  assent_adapter_types_call_free(call);
  return outcome;
}

// Returns a list that holds a copy of `item`. The caller frees it.
static adapter_list_string_t create_singleton_list(text item) {
  text owned = copy_text(item);
  return (adapter_list_string_t){duplicate_bytes(&owned, sizeof owned), 1};
}

void exports_assent_adapter_participant_describe(text *settings,
                                                 assent_adapter_types_description_t *ret) {
  static const assent_adapter_types_mode_t modes[] = {
      ASSENT_ADAPTER_TYPES_MODE_TWO_PHASE, ASSENT_ADAPTER_TYPES_MODE_SAGA,
      ASSENT_ADAPTER_TYPES_MODE_PIVOT, ASSENT_ADAPTER_TYPES_MODE_DEFERRED};
  // No phase is declared idempotent, so the host calls `resolve` before it repeats one.
  // `assent adapter test` checks these declarations against the service.
  assent_adapter_types_operation_t catch_all = {
      .modes = {duplicate_bytes(modes, sizeof modes), COUNT(modes)},
  };
  *ret = (assent_adapter_types_description_t){
      .operations = {duplicate_bytes(&catch_all, sizeof catch_all), 1},
      .reusable = true,
  };
  text url = get_url_setting(*settings);
  if (is_http_url(url)) {
    ret->needs.urls = create_singleton_list(url);
  } else {
    ret->problems =
        create_singleton_list(LITERAL("set `url` to an address such as \"http://127.0.0.1:9001\""));
  }
  adapter_string_free(settings);
}

void exports_assent_adapter_participant_prepare(call_t *call, outcome_t *ret) {
  *ret = perform_phase(call, ASSENT_ADAPTER_TYPES_PHASE_PREPARE);
}

void exports_assent_adapter_participant_commit(call_t *call, outcome_t *ret) {
  *ret = perform_phase(call, ASSENT_ADAPTER_TYPES_PHASE_COMMIT);
}

void exports_assent_adapter_participant_compensate(call_t *call, outcome_t *ret) {
  *ret = perform_phase(call, ASSENT_ADAPTER_TYPES_PHASE_COMPENSATE);
}

// Asks the service whether `phase` was applied. Replace this with its own lookup API.
void exports_assent_adapter_participant_resolve(call_t *call, assent_adapter_types_phase_t phase,
                                                resolution_t *ret) {
  response_t response;
  failure_t failure;
  if (send_request(call, phase, true, &response, &failure)) {
    *ret = interpret_status_response(&response);
    assent_adapter_http_response_free(&response);
  } else {
    *ret = (resolution_t){ASSENT_ADAPTER_TYPES_RESOLUTION_RETRY,
                          {.retry = {.reason = copy_reason(&failure)}}};
    assent_adapter_http_failure_free(&failure);
  }
  assent_adapter_types_call_free(call);
}

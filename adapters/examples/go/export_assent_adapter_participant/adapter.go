// An Assent adapter that posts each phase of a step to an HTTP service.
// The generated bindings dictate the names of this package and of its module.
package export_assent_adapter_participant

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/url"
	"runtime/debug"
	"slices"
	"strings"

	http "wit_component/assent_adapter_http"
	assent "wit_component/assent_adapter_types"
	wit "wit_component/wit_types"
)

// The collector reads the clock, which traps if it happens while the host is copying a value in.
// An instance that serves a single call does not need garbage collection.
func init() {
	debug.SetGCPercent(-1)
}

func Describe(settings string) assent.Description {
	description := assent.Description{
		Operations: []assent.Operation{{
			Name: wit.None[string](),
			Modes: []assent.Mode{
				assent.ModeTwoPhase, assent.ModeSaga, assent.ModePivot, assent.ModeDeferred,
			},
			// No phase is declared idempotent, so the host calls Resolve before it repeats one.
			// `assent adapter test` checks these declarations against the service.
			Idempotent: nil,
		}},
		Reusable: false,
	}
	if address := readURLSetting(settings); isHTTPURL(address) {
		description.Needs.Urls = []string{address}
	} else {
		description.Problems = []string{"set `url` to an address such as \"http://127.0.0.1:9001\""}
	}
	return description
}

var phaseNames = map[assent.Phase]string{
	assent.PhasePrepare: "prepare", assent.PhaseCommit: "commit", assent.PhaseCompensate: "compensate",
}

func Prepare(call assent.Call) assent.Outcome {
	return performPhase(call, assent.PhasePrepare)
}

func Commit(call assent.Call) assent.Outcome {
	return performPhase(call, assent.PhaseCommit)
}

func Compensate(call assent.Call) assent.Outcome {
	return performPhase(call, assent.PhaseCompensate)
}

// Resolve asks the service whether phase was applied. Replace this with its own lookup API.
func Resolve(call assent.Call, phase assent.Phase) assent.Resolution {
	result := http.Send(buildRequest(call, "GET", phaseNames[phase]+"/status"))
	if result.IsErr() {
		return assent.MakeResolutionRetry(assent.Later{Reason: describeFailure(result.Err())})
	}
	status, body := result.Ok().Status, decodeBody(result.Ok())
	var statusReply struct {
		Applied *bool           `json:"applied"`
		Output  json.RawMessage `json:"output"`
	}
	if status == 200 && json.Unmarshal([]byte(body), &statusReply) == nil && statusReply.Applied != nil {
		if *statusReply.Applied {
			return assent.MakeResolutionApplied(cmp.Or(string(statusReply.Output), "null"))
		}
		return assent.MakeResolutionNotApplied()
	}
	summary := fmt.Sprintf("HTTP %d: %s", status, body)
	switch status {
	case 401, 403, 429, 500, 502, 503, 504:
		return assent.MakeResolutionRetry(assent.Later{Reason: summary})
	default:
		// A 404 may mean that the route is missing, so it is not proof of "not applied".
		return assent.MakeResolutionCannotTell(summary)
	}
}

// readURLSetting returns the `url` string in the JSON settings, or "" if there is none.
func readURLSetting(settings string) string {
	var parsed struct {
		URL string `json:"url"`
	}
	if json.Unmarshal([]byte(settings), &parsed) != nil {
		return ""
	}
	return parsed.URL
}

func isHTTPURL(address string) bool {
	parsed, err := url.Parse(address)
	return err == nil && parsed.Host != "" && (parsed.Scheme == "http" || parsed.Scheme == "https")
}

// performPhase posts the input of call for phase, and converts the reply to an outcome.
func performPhase(call assent.Call, phase assent.Phase) assent.Outcome {
	if call.Operation == "." || call.Operation == ".." {
		return assent.MakeOutcomeRefused(`the operations "." and ".." cannot be path segments`)
	}
	result := http.Send(buildRequest(call, "POST", phaseNames[phase]))
	if result.IsErr() {
		reason := describeFailure(result.Err())
		if result.Err().Tag() == http.FailureNotSent {
			return assent.MakeOutcomeRetry(assent.Later{Reason: reason})
		}
		return assent.MakeOutcomeUnknown(reason)
	}

	status, body := result.Ok().Status, decodeBody(result.Ok())
	// A 202 is not finished, and a 207 may list failures.
	if status/100 == 2 && status != 202 && status != 207 && !reportsFailure(body) {
		if body != "" && !json.Valid([]byte(body)) {
			quoted, _ := json.Marshal(body)
			body = string(quoted)
		}
		return assent.MakeOutcomeApplied(cmp.Or(body, "null"))
	}
	summary := fmt.Sprintf("HTTP %d: %s", status, body)
	switch status {
	case 409, 422:
		return assent.MakeOutcomeRefused(summary)
	case 401, 403, 404, 425, 429:
		return assent.MakeOutcomeRetry(assent.Later{Reason: summary})
	default:
		// Even a 503 may come from a proxy that has already forwarded the request.
		return assent.MakeOutcomeUnknown(summary)
	}
}

// buildRequest builds a request to {url}/{operation}/{path}. A POST carries the step's input.
func buildRequest(call assent.Call, method, path string) http.Request {
	address := strings.TrimRight(call.EndpointUrl.SomeOr(readURLSetting(call.Settings)), "/")
	if call.Operation != "" {
		address += "/" + call.Operation
	}
	request := http.Request{
		Method: method,
		Url:    address + "/" + path,
		Headers: http.Headers{
			{F0: "Cache-Control", F1: "no-cache"},
			{F0: "Content-Type", F1: "application/json"},
			{F0: "Idempotency-Key", F1: call.IdempotencyKey},
			{F0: "traceparent", F1: call.Traceparent},
		},
	}
	if method == "POST" {
		// To read the input and keep amounts exact, decode them as `json.Number`.
		request.Body = []byte(call.Input)
	}
	return request
}

func describeFailure(failure http.Failure) string {
	if failure.Tag() == http.FailureNotSent {
		return failure.NotSent()
	}
	return failure.MaybeSent()
}

// decodeBody replaces invalid UTF-8, since returning it to the host traps.
func decodeBody(response http.Response) string {
	body := strings.ToValidUTF8(string(response.Body), "\uFFFD")
	return strings.TrimSpace(strings.TrimPrefix(body, "\uFEFF"))
}

// reportsFailure reports whether body contradicts a success status. Adapt it to the service's own
// conventions.
func reportsFailure(body string) bool {
	// Markup is a sign-on page or a SOAP fault, and U+FFFD replaces bytes that are not UTF-8.
	if strings.HasPrefix(body, "<") || strings.Contains(body, "\uFFFD") {
		return true
	}
	var fields map[string]json.RawMessage
	if json.Unmarshal([]byte(body), &fields) != nil {
		return false
	}
	isAnyOf := func(name string, values ...string) bool {
		return slices.Contains(values, strings.Trim(string(fields[name]), `"`))
	}
	isSet := func(name string) bool { return !isAnyOf(name, "", "null", "false", "0", "[]", "{}") }
	hasErrorCode := fields["msg"] != nil && !isAnyOf("code", "", "0", "200")
	return isSet("error") || isSet("errors") || isAnyOf("success", "false") || hasErrorCode
}

package handlerhost

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/url"
)

// CheckOptions say what [Host.Check] tries. The zero value leaves that to the host.
type CheckOptions struct {
	Languages []string
	Runtime   string
}

// A Report says whether a host can run handlers.
type Report struct {
	OK          bool      `json:"ok"`
	Checks      []Finding `json:"checks"`
	Protections []string  `json:"protections"`
}

// A Finding is the result of one of a report's checks.
type Finding struct {
	Name   string `json:"name"`
	OK     bool   `json:"ok"`
	Detail string `json:"detail"`
	Hint   string `json:"hint"`
}

// A NamedHandler is one that a request can name in its Handler field.
type NamedHandler struct {
	Name         string          `json:"name"`
	Language     string          `json:"language"`
	Description  string          `json:"description"`
	InputSchema  json.RawMessage `json:"input_schema"`
	OutputSchema json.RawMessage `json:"output_schema"`
}

// Check gives the report of `handler check`. A check that fails is in the report, and is no error.
func (h *Host) Check(ctx context.Context, options CheckOptions) (*Report, error) {
	query := url.Values{"language": options.Languages}
	if options.Runtime != "" {
		query.Set("runtime", options.Runtime)
	}
	return ask[Report](ctx, h, http.MethodGet, "/v1/check?"+query.Encode(), nil)
}

// Handlers lists the host's named handlers.
func (h *Host) Handlers(ctx context.Context) ([]NamedHandler, error) {
	list, err := ask[struct{ Handlers []NamedHandler }](ctx, h, http.MethodGet, "/v1/handlers", nil)
	if err != nil {
		return nil, err
	}
	return list.Handlers, nil
}

// ask calls a route of the HTTP API over the connection.
func ask[Answer any](ctx context.Context, host *Host, method, path string, body map[string]any) (*Answer, error) {
	request := map[string]any{"method": method, "path": path}
	if body != nil {
		request["body"] = body
	}
	if err := checkText(body); err != nil {
		return nil, invalid(err)
	}
	payload, err := encode(request)
	if err != nil {
		return nil, invalid(err)
	}
	last, failed := host.exchange(ctx, "request", payload, listeners{})
	if failed != nil {
		return nil, failed
	}
	if last.tag == "outcome" {
		if outcome := parseOutcome(ctx, last.payload); !outcome.OK {
			return nil, outcome.Error
		}
	}
	var response struct {
		Status int
		Body   json.RawMessage
	}
	if err := json.Unmarshal(last.payload, &response); err != nil {
		return nil, unreadable(err)
	}
	answer := new(Answer)
	if response.Status/100 != 2 {
		if refused := refusal(response.Body); refused != nil {
			return nil, refused
		}
		// The report of a failed check comes with 503.
		if _, isReport := any(answer).(*Report); !isReport || response.Status != http.StatusServiceUnavailable {
			return nil, unreadable(fmt.Errorf("%s %s has the status %d", method, path, response.Status))
		}
	}
	if err := json.Unmarshal(response.Body, answer); err != nil {
		return nil, unreadable(err)
	}
	return answer, nil
}

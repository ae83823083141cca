package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"
)

const (
	pollMs       = 30_000
	firstPause   = 50 * time.Millisecond
	longestPause = time.Second
)

// Submitted is a run that the server has stored.
type Submitted struct {
	ID string `json:"id"`
	// State is "queued", "running" or "done".
	State string `json:"state"`
}

// A RunRecord is what the server knows of a run.
type RunRecord struct {
	ID string `json:"id"`
	// State is "queued", "running" or "done".
	State string `json:"state"`
	// Tenant is empty for the operator's runs.
	Tenant string `json:"tenant"`
	// API is the protocol that it came by.
	API string `json:"api"`
	// Submitted is false for another call that the server recorded.
	Submitted bool              `json:"submitted"`
	Handler   string            `json:"handler"`
	Language  string            `json:"language"`
	Labels    map[string]string `json:"labels"`
	CreatedAt time.Time         `json:"created_at"`
	// StartedAt, EndedAt and OK are nil until they are known.
	StartedAt *time.Time `json:"started_at"`
	EndedAt   *time.Time `json:"ended_at"`
	OK        *bool      `json:"ok"`
	ErrorKind string     `json:"error_kind"`
	// Outcome is nil until a submitted run is done, and in the history.
	Outcome *Outcome `json:"outcome"`
}

// RunOptions say whose run an id names. The zero value means the caller's own.
type RunOptions struct {
	// Tenant is for the operator alone.
	Tenant string
}

// Filters say which records [Host.History] gives. The zero value matches all.
type Filters struct {
	// State is "queued", "running", "done" or "all".
	State   string
	Handler string
	Labels  map[string]string
	// Since and Until keep the records with Since <= CreatedAt < Until.
	Since, Until time.Time
	// Tenant is for the operator alone: the name of a tenant, or "" for the operator's own runs.
	Tenant *string
	// PageSize is how many records to ask for at a time.
	PageSize int
}

// Submit has the server store a run, which outlives the connection. The context ends only the request.
func (h *Host) Submit(ctx context.Context, request Request, input any) (*Submitted, error) {
	if len(request.Functions) > 0 || request.OnLog != nil {
		return nil, invalid(errors.New("a submitted run outlives its connection, so it takes neither Functions nor OnLog"))
	}
	// The route takes no path, even on a private host.
	call, refused := h.prepareWith(ctx, request, false)
	if refused != nil {
		return nil, refused
	}
	encoded, err := encode(input)
	if err != nil {
		return nil, invalid(fmt.Errorf("the input is not JSON: %w", err))
	}
	call.fields["input"] = json.RawMessage(encoded)
	put(call.fields, "id", request.ID)
	return ask[Submitted](ctx, h, http.MethodPost, "/v1/runs", call.fields)
}

// GetRun gives a run's record, with its outcome once it is done.
func (h *Host) GetRun(ctx context.Context, id string, options RunOptions) (*RunRecord, error) {
	return h.getRun(ctx, id, options, url.Values{})
}

// Wait gives a submitted run's outcome, however the run ends. The error says why the wait itself failed, and it keeps
// asking through errors that are retryable. The context ends only the wait.
func (h *Host) Wait(ctx context.Context, id string, options RunOptions) (*Outcome, error) {
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		asked := time.Now()
		record, err := h.getRun(ctx, id, options, url.Values{"wait_ms": {strconv.Itoa(pollMs)}})
		var failed *Error
		switch {
		case err != nil:
			if !errors.As(err, &failed) || !failed.Retryable {
				return nil, err
			}
		case record.Outcome != nil:
			return record.Outcome, nil
		case record.State == "done":
			return nil, invalid(fmt.Errorf("the call %q was not submitted, so the server has not kept its outcome", id))
		}
		// This spaces out the polls that end at once, as when the server is stopping or down.
		select {
		case <-time.After(pause - time.Since(asked)):
		case <-ctx.Done():
			return nil, cancelled(ctx)
		}
	}
}

// Cancel cancels a run. It gives false if none with this id is queued or running.
func (h *Host) Cancel(ctx context.Context, id string, options RunOptions) (bool, error) {
	_, err := askRun[struct{}](ctx, h, http.MethodDelete, id, options, url.Values{})
	var failed *Error
	if errors.As(err, &failed) && failed.Type == "NotFound" {
		return false, nil
	}
	return err == nil, err
}

// History gives an iterator over the records that match every filter, newest first. It asks for each page as the
// caller reaches it, and ends after an error. From Go 1.23, a for loop can range over it.
func (h *Host) History(ctx context.Context, filters Filters) func(yield func(*RunRecord, error) bool) {
	return func(yield func(*RunRecord, error) bool) {
		if err := h.walk(ctx, filters, func(record *RunRecord) bool { return yield(record, nil) }); err != nil {
			yield(nil, err)
		}
	}
}

func (h *Host) walk(ctx context.Context, filters Filters, visit func(*RunRecord) bool) error {
	query, err := filters.query()
	if err != nil {
		return invalid(err)
	}
	for {
		page, err := ask[struct {
			Runs []*RunRecord
			Next json.RawMessage
		}](ctx, h, http.MethodGet, "/v1/runs?"+query.Encode(), nil)
		if err != nil {
			return err
		}
		// An older server ignores the filters, and lists its calls in flight.
		if page.Next == nil {
			return invalid(errors.New("the server is too old to keep a history")).hint("upgrade the server")
		}
		var cursor *string
		if err := json.Unmarshal(page.Next, &cursor); err != nil {
			return unreadable(err)
		}
		for _, record := range page.Runs {
			if !visit(record) {
				return nil
			}
		}
		if cursor == nil {
			return nil
		}
		query.Set("cursor", *cursor)
	}
}

func (f *Filters) query() (url.Values, error) {
	query := url.Values{"state": {"all"}}
	for name, text := range map[string]string{"state": f.State, "handler": f.Handler} {
		if text != "" {
			query.Set(name, text)
		}
	}
	for name, moment := range map[string]time.Time{"since": f.Since, "until": f.Until} {
		if !moment.IsZero() {
			query.Set(name, moment.UTC().Format(time.RFC3339Nano))
		}
	}
	for key, value := range f.Labels {
		// The server would split it there, and match another label.
		if strings.Contains(key, "=") {
			return nil, fmt.Errorf("the label's key %q holds a `=`", key)
		}
		query.Add("label", key+"="+value)
	}
	if f.Tenant != nil {
		query.Set("tenant", *f.Tenant)
	}
	if f.PageSize != 0 {
		query.Set("limit", strconv.Itoa(f.PageSize))
	}
	for name, values := range query {
		if !isText(values) {
			return nil, fmt.Errorf("the filter `%s` holds bytes that are not UTF-8", name)
		}
	}
	return query, nil
}

func (h *Host) getRun(ctx context.Context, id string, options RunOptions, query url.Values) (*RunRecord, error) {
	sent, err := askRun[struct {
		RunRecord
		// It hides the record's own, so that it is read like any other outcome.
		Outcome *json.RawMessage `json:"outcome"`
	}](ctx, h, http.MethodGet, id, options, query)
	if err != nil {
		return nil, err
	}
	record := sent.RunRecord
	if sent.Outcome != nil {
		// If the run was cancelled, the caller's context is not the cause.
		record.Outcome = parseOutcome(context.Background(), *sent.Outcome)
	}
	return &record, nil
}

func askRun[T any](ctx context.Context, h *Host, method, id string, options RunOptions, query url.Values) (*T, error) {
	if id == "" {
		return nil, invalid(errors.New("the run's id is empty"))
	}
	if options.Tenant != "" {
		query.Set("tenant", options.Tenant)
	}
	return ask[T](ctx, h, method, "/v1/runs/"+url.PathEscape(id)+"?"+query.Encode(), nil)
}

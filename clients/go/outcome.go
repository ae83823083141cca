package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
)

// An Outcome describes a whole call.
type Outcome struct {
	ID string `json:"id"`
	OK bool   `json:"ok"`
	// Output is the handler's result. [Decode] reads it.
	Output json.RawMessage `json:"output"`
	// Error is nil exactly if OK is true.
	Error *Error `json:"error"`
	// Started says whether any of the handler's code may have run. If not, a retry repeats nothing.
	Started   bool     `json:"started"`
	Warnings  []string `json:"warnings"`
	Stdout    string   `json:"stdout"`
	Stderr    string   `json:"stderr"`
	Truncated bool     `json:"truncated"`
	// ExitCode is nil if the host ended the call or never started it.
	ExitCode     *int     `json:"exit_code"`
	Runtime      string   `json:"runtime"`
	Files        []File   `json:"files"`
	Usage        Usage    `json:"usage"`
	Protections  []string `json:"protections"`
	Kept         string   `json:"kept,omitempty"`
	RefusedHosts []string `json:"refused_hosts,omitempty"`
}

// A File is one that the call made in its scratch folder.
type File struct {
	Path   string `json:"path"`
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
	MIME   string `json:"mime"`
	Text   bool   `json:"text"`
	// Data is nil if the request's ReturnFiles was false.
	Data []byte `json:"data"`
}

// Usage is what a call cost. A figure that was not measured is nil.
type Usage struct {
	WallMs          *float64 `json:"wall_ms"`
	QueueMs         *float64 `json:"queue_ms"`
	CPUMs           *float64 `json:"cpu_ms"`
	PeakMemoryBytes *int64   `json:"peak_memory_bytes"`
	// Start is "cold", "warm" or "reused".
	Start string `json:"start"`
}

// An Error says why there is no result.
type Error struct {
	// Kind is a name such as "exception", "timeout", "cancelled" or "unavailable".
	Kind string `json:"kind"`
	// Type is the class of the handler's exception.
	Type    string `json:"type"`
	Message string `json:"message"`
	// Line is the line of the handler's source, or 0.
	Line      int             `json:"line"`
	Traceback string          `json:"traceback"`
	Hint      string          `json:"hint"`
	Retryable bool            `json:"retryable"`
	Data      json.RawMessage `json:"data"`
	// Outcome is the outcome that holds this error.
	Outcome *Outcome `json:"-"`

	cause error
}

func (e *Error) Error() string {
	text := e.Kind + ": "
	if e.Type != "" {
		text += e.Type + ": "
	}
	text += e.Message
	if e.Line > 0 {
		text += fmt.Sprintf(" (line %d)", e.Line)
	}
	if e.Hint != "" {
		text += "; hint: " + e.Hint
	}
	return text
}

// Unwrap gives the cause on this side of the connection, such as [context.Canceled], or nil.
func (e *Error) Unwrap() error { return e.cause }

// failure makes an error of the client's own, in an outcome that has not started. The format may hold %w.
func failure(kind, format string, values ...any) *Error {
	text := fmt.Errorf(format, values...)
	err := &Error{Kind: kind, Message: text.Error(), cause: errors.Unwrap(text)}
	err.Outcome = &Outcome{Error: err}
	return err
}

func invalid(why error) *Error { return failure("invalid_request", "%w", why) }

func cancelled(ctx context.Context) *Error {
	return failure("cancelled", "the call was cancelled: %w", ctx.Err())
}

func unreadable(why error) *Error {
	return failure("internal", "cannot read the host's answer: %w", why).started(true)
}

func (e *Error) started(may bool) *Error {
	e.Outcome.Started = may
	return e
}

func (e *Error) retryable(is bool) *Error {
	e.Retryable = is
	return e
}

func (e *Error) hint(text string) *Error {
	e.Hint = text
	return e
}

func (e *Error) outcomeOf(id string) *Outcome {
	e.Outcome.ID = id
	return e.Outcome
}

// clone gives each of the calls that one fault ends an error and an outcome of its own.
func (e *Error) clone() *Error {
	err, outcome := *e, *e.Outcome
	err.Outcome, outcome.Error = &outcome, &err
	return &err
}

func parseOutcome(ctx context.Context, payload []byte) *Outcome {
	outcome := &Outcome{Started: true}
	if err := json.Unmarshal(payload, outcome); err != nil {
		return unreadable(err).Outcome
	}
	if outcome.OK != (outcome.Error == nil) || outcome.OK && outcome.Output == nil {
		return unreadable(errors.New("an outcome must have either a result or an error")).Outcome
	}
	if !outcome.OK {
		outcome.Error.Outcome = outcome
		if outcome.Error.Kind == "cancelled" {
			outcome.Error.cause = ctx.Err()
		}
	}
	return outcome
}

// refusal gives the error in the body of an HTTP response, or nil if the body is no failed outcome.
func refusal(body []byte) *Error {
	var outcome Outcome
	if json.Unmarshal(body, &outcome) != nil || outcome.OK || outcome.Error == nil || outcome.Error.Kind == "" {
		return nil
	}
	outcome.Error.Outcome = &outcome
	return outcome.Error
}

package handlerhost

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
)

// A Session is a shell that keeps its folder, variables and jobs between commands.
type Session struct {
	host *Host
	name string
}

// SessionOptions say what [Session.Start] starts. The zero value is an interactive shell on the host's machine.
type SessionOptions struct {
	// Command is the one command to run, in place of an interactive shell.
	Command string
	// SSH names one of the host's SSH targets.
	SSH string
	// Mirror names a second transcript that gets the session's lines.
	Mirror string
	// Force replaces a session that exists.
	Force bool
}

// Exec says what [Session.Exec] does.
type Exec struct {
	// Action is "terminal", which is the default, or "python", "nodejs", "output" or "reset".
	Action string
	Code   string
	// WaitMs replaces the host's limits on the wait for the command.
	WaitMs *int
	// AllowRunning lets a busy session take the code.
	AllowRunning bool
}

// A Reply is what a session has shown since the last one.
type Reply struct {
	// State is "done", "running", "waiting_for_input", "busy" or "ended".
	State        string   `json:"state"`
	Output       string   `json:"output"`
	ExitCode     *int     `json:"exit_code"`
	Truncated    bool     `json:"truncated"`
	Reason       string   `json:"reason"`
	RefusedHosts []string `json:"refused_hosts"`
}

// Input is for a session's terminal. It has one of Data, Signal and Resize.
type Input struct {
	// Data is typed as it is, so a line needs its "\n".
	Data []byte
	// Signal is a name such as "INT", for the foreground job.
	Signal string
	Resize *Size
	// Seq is this input's place in the order, from 1.
	Seq uint64
}

// Size is that of a terminal.
type Size struct {
	Cols int `json:"cols"`
	Rows int `json:"rows"`
}

// Status describes a session.
type Status struct {
	Name string `json:"name"`
	// State is "init", "running" or "done".
	State           string   `json:"state"`
	Version         uint64   `json:"version"`
	ExitCode        *int     `json:"exit_code"`
	Reason          string   `json:"reason"`
	Busy            bool     `json:"busy"`
	Command         string   `json:"command"`
	SSH             string   `json:"ssh"`
	Mirror          string   `json:"mirror"`
	Confined        bool     `json:"confined"`
	Protections     []string `json:"protections"`
	NextSeq         uint64   `json:"next_seq"`
	TranscriptError string   `json:"transcript_error"`
	AuditError      string   `json:"audit_error"`
}

// Lines are a part of a session's transcript.
type Lines struct {
	Lines  []string `json:"lines"`
	Offset int64    `json:"offset"`
	Total  int64    `json:"total"`
}

// Session refers to the session of this name, whether or not it exists yet.
func (h *Host) Session(name string) *Session { return &Session{h, name} }

// Sessions lists the host's sessions.
func (h *Host) Sessions(ctx context.Context) ([]Status, error) {
	list, err := ask[struct{ Sessions []Status }](ctx, h, http.MethodGet, "/v1/sessions", nil)
	if err != nil {
		return nil, err
	}
	return list.Sessions, nil
}

// Start starts the session, or keeps or replaces one that exists.
func (s *Session) Start(ctx context.Context, options SessionOptions) (*Status, error) {
	body := map[string]any{}
	put(body, "command", options.Command)
	put(body, "ssh", options.SSH)
	put(body, "mirror", options.Mirror)
	put(body, "force", options.Force)
	return askSession[Status](ctx, s, http.MethodPut, "", body)
}

// Exec runs code, and first starts the session if necessary. Cancelling ends the wait, and not the command.
func (s *Session) Exec(ctx context.Context, exec Exec) (*Reply, error) {
	body := map[string]any{"action": "terminal", "code": exec.Code}
	put(body, "action", exec.Action)
	put(body, "wait_ms", exec.WaitMs)
	put(body, "allow_running", exec.AllowRunning)
	return askSession[Reply](ctx, s, http.MethodPost, "/exec", body)
}

// Input types keys, sends a signal or resizes the terminal.
func (s *Session) Input(ctx context.Context, input Input) (*Status, error) {
	body := map[string]any{}
	if input.Data != nil {
		body["data_base64"] = input.Data
	}
	put(body, "signal", input.Signal)
	put(body, "resize", input.Resize)
	put(body, "seq", input.Seq)
	return askSession[Status](ctx, s, http.MethodPost, "/input", body)
}

// Lines reads up to limit lines of the transcript. A negative offset counts from the end.
func (s *Session) Lines(ctx context.Context, offset int64, limit int) (*Lines, error) {
	return askSession[Lines](ctx, s, http.MethodGet, fmt.Sprintf("/lines?offset=%d&limit=%d", offset, limit), nil)
}

// Status describes the session. It is an error if there is none.
func (s *Session) Status(ctx context.Context) (*Status, error) {
	return askSession[Status](ctx, s, http.MethodGet, "", nil)
}

// Stop ends the session and all of its processes.
func (s *Session) Stop(ctx context.Context) (*Status, error) {
	s.host.interpreters.forget(s.name)
	return askSession[Status](ctx, s, http.MethodDelete, "", nil)
}

func askSession[T any](ctx context.Context, s *Session, method, rest string, body map[string]any) (*T, error) {
	if s.name == "" {
		return nil, invalid(errors.New("the session's name is empty"))
	}
	return ask[T](ctx, s.host, method, "/v1/sessions/"+url.PathEscape(s.name)+rest, body)
}

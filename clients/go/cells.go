package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"strings"
)

// A Cell is code for a session's interpreter, which keeps its variables. A field at its zero value takes the default.
type Cell struct {
	Code string
	// Language is "python", which is the default, or "node" or "typescript".
	Language string
	// TimeoutMs is how long the cell may run before it is interrupted.
	TimeoutMs int
	// Packages are added to the session first.
	Packages []string
	// Env holds variables for this cell only.
	Env map[string]string
	// Functions are globals in the cell. Several calls may be open at once.
	Functions map[string]Function
	// OnLog and OnDisplay get output and displays as they come, in the goroutine that waits for the cell.
	OnLog     func(stream, text string)
	OnDisplay func(Display)
}

// A Display is one thing that a cell showed, in each form that it has, by MIME type.
type Display map[string]json.RawMessage

// PNG gives the bytes of a PNG file, or nil if the display has no such form.
func (d Display) PNG() []byte {
	var data []byte
	if json.Unmarshal(d["image/png"], &data) != nil {
		return nil
	}
	return data
}

// A CellReply describes a whole cell.
type CellReply struct {
	// State is "done", or "ended" if the session is gone.
	State string `json:"state"`
	// Value is the last expression as JSON, or null. [Decode] reads it.
	Value json.RawMessage `json:"value"`
	// Text is the last expression as a person would see it.
	Text     string    `json:"text"`
	Displays []Display `json:"displays"`
	Stdout   string    `json:"stdout"`
	Stderr   string    `json:"stderr"`
	// Error says why the cell failed, if it did.
	Error *Error `json:"error"`
	// StateLost says whether the variables of earlier cells are gone.
	StateLost    bool     `json:"state_lost"`
	Truncated    bool     `json:"truncated"`
	Warnings     []string `json:"warnings"`
	RefusedHosts []string `json:"refused_hosts"`
}

// Cell runs a cell, and first starts the session if necessary. A cell that fails says so in its reply, and an error
// means that there is no reply. Cancelling the context interrupts the cell and keeps the variables.
func (s *Session) Cell(ctx context.Context, cell Cell) (*CellReply, error) {
	payload, err := cell.encode(s.name)
	if err != nil {
		return nil, invalid(err)
	}
	listeners := listeners{functions: maps.Clone(cell.Functions), onLog: cell.OnLog, onDisplay: cell.OnDisplay}
	last, failed := s.host.exchange(ctx, "cell", payload, listeners)
	if failed != nil {
		return nil, failed
	}
	if last.tag == "outcome" {
		refused := parseOutcome(ctx, last.payload).Error
		if refused != nil && strings.Contains(refused.Message, `does not know the frame "cell"`) {
			refused = failure("unavailable", "the host is too old to run cells: %s", refused.Message).
				hint("upgrade the host to this client's version")
		}
		if refused != nil {
			return nil, refused
		}
	}
	var response struct {
		Body     *CellReply
		Instance string
	}
	if err := json.Unmarshal(last.payload, &response); err != nil {
		return nil, unreadable(err)
	}
	reply := response.Body
	if reply == nil {
		return nil, unreadable(errors.New("it has no reply"))
	}
	s.host.interpreters.note(s.name, cell.Language, response.Instance, reply)
	if reply.Error != nil {
		reply.Error.Outcome = &Outcome{Error: reply.Error, Started: true}
		if reply.Error.Kind == "cancelled" {
			reply.Error.cause = ctx.Err()
		}
	}
	return reply, nil
}

func (c *Cell) encode(session string) ([]byte, error) {
	body := map[string]any{"code": c.Code}
	put(body, "language", c.Language)
	put(body, "timeout_ms", c.TimeoutMs)
	putList(body, "packages", c.Packages)
	putMap(body, "env", c.Env, func(text string) string { return text })
	functions := []string{}
	for name, function := range c.Functions {
		if function == nil {
			return nil, fmt.Errorf("the function %q is nil", name)
		}
		functions = append(functions, name)
	}
	frame := map[string]any{"session": session, "cell": body, "functions": functions}
	put(frame, "logs", c.OnLog != nil || c.OnDisplay != nil)
	if err := checkText(frame); err != nil {
		return nil, err
	}
	return encode(frame)
}

package handlerhost

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"strings"
)

// A Function answers a handler's context.call(name, input), in a goroutine of its own. Its context is cancelled when
// the call ends. Its result is encoded as by [json.Marshal], and its error or panic is raised in the handler.
type Function func(ctx context.Context, input json.RawMessage) (any, error)

// Func makes a [Function] of one with its own types. The input is read with [Decode].
func Func[Input, Output any](function func(context.Context, Input) (Output, error)) Function {
	return func(ctx context.Context, raw json.RawMessage) (any, error) {
		var input Input
		if err := Decode(raw, &input); err != nil {
			return nil, fmt.Errorf("the input does not fit the function: %w", err)
		}
		return function(ctx, input)
	}
}

// lastNumber finds the number of a cell's call, even if the input before it is nested too deeply to be read.
var lastNumber = regexp.MustCompile(`,"number":([0-9]+)}$`)

// answer replies to a `call` frame, however the function ends.
func (w *work) answer(call frame) {
	problem := "the function's goroutine exited without a result"
	isAnswered := false
	reply := frame{tag: "reply", id: call.id}
	if found := lastNumber.FindSubmatch(call.payload[max(0, len(call.payload)-40):]); found != nil {
		reply.tag = "reply:" + string(found[1])
	}
	defer func() {
		if value := recover(); value != nil {
			problem = fmt.Sprint("panic: ", value)
		}
		// A failure that a cancel has caused could overtake that cancel, and pass for the handler's own.
		if !isAnswered && w.ctx.Err() == nil {
			if err := w.reply(reply, "error", problem); err != nil {
				w.reply(reply, "error", "cannot send the function's error: "+err.Error())
			}
		}
	}()
	if output, err := w.invoke(call.payload); err != nil {
		problem = describe(err)
	} else if err := w.reply(reply, "output", output); err != nil {
		problem = "cannot send the function's result: " + err.Error()
	} else {
		isAnswered = true
	}
}

func (w *work) reply(header frame, member string, value any) error {
	payload, err := encode(map[string]any{member: value})
	if err != nil {
		return fmt.Errorf("it is not JSON: %w", err)
	}
	// A cancelled call may still use its functions during its grace.
	if err := w.connection.send(context.Background(), frame{header.tag, header.id, payload}); err != nil {
		return errors.New(err.Message)
	}
	return nil
}

func (w *work) invoke(payload []byte) (any, error) {
	var call struct {
		Name  string
		Input json.RawMessage
	}
	if err := json.Unmarshal(payload, &call); err != nil {
		return nil, fmt.Errorf("cannot read the function's input: %w", err)
	}
	function := w.functions[call.Name]
	if function == nil {
		return nil, errors.New("there is no function named " + call.Name)
	}
	return function(w.ctx, call.Input)
}

// describe puts an error's type first, unless it is one that says nothing, as those of errors.New and fmt.Errorf.
func describe(err error) string {
	name := strings.TrimPrefix(fmt.Sprintf("%T", err), "*")
	if strings.HasPrefix(name, "errors.") || strings.HasPrefix(name, "fmt.") {
		return err.Error()
	}
	return name + ": " + err.Error()
}

// Runs a handler from Go, through `handler run --request -`.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"os/exec"
	"syscall"
	"time"
)

// Outcome holds the fields that this program uses.
type Outcome struct {
	Output         json.RawMessage
	Stdout, Stderr string
	Error          *struct {
		Kind, Message, Hint string
		Retryable           bool
	}
}

// Run makes one call. It fails only if there is no outcome; a handler's failure is in the outcome.
func Run(ctx context.Context, language, source string, input any) (*Outcome, error) {
	request, err := json.Marshal(map[string]any{"language": language, "source": source, "input": input})
	if err != nil {
		return nil, err
	}
	command := exec.CommandContext(ctx, "handler", "run", "--request", "-")
	command.Stdin = bytes.NewReader(request)
	// After SIGTERM the command still prints an outcome, with the logs so far.
	command.Cancel = func() error { return command.Process.Signal(syscall.SIGTERM) }
	command.WaitDelay = 5 * time.Second
	printed, runErr := command.Output()
	var outcome Outcome
	if err := json.Unmarshal(printed, &outcome); err != nil {
		return nil, errors.Join(runErr, err)
	}
	return &outcome, nil
}

func main() {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	source := "def handler(input): return {'sum': input['a'] + input['b']}"
	outcome, err := Run(ctx, "python", source, map[string]int{"a": 1, "b": 2})
	if err != nil {
		log.Fatal(err)
	}
	if outcome.Error != nil {
		log.Fatalf("%s: %s", outcome.Error.Kind, outcome.Error.Message)
	}
	fmt.Println(string(outcome.Output))
}

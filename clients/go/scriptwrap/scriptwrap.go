// Package scriptwrap has the surface of llmsafespaces' package of that name, and runs the handlers in a sandbox.
//
// All calls share one private host. It starts at first use and again if it dies, and it ends with this program.
// It takes its grants and limits from the settings file and the HANDLER_* variables. [SetHost] chooses another host.
package scriptwrap

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"handler.invalid/handlerhost"
)

// Language is what a handler is written in.
type Language string

// The languages that [Execute] takes.
const (
	LanguagePython Language = "python"
	LanguageNode   Language = "node"
)

const (
	noExitCode = -1
	checkTime  = 2 * time.Minute
)

var (
	chosenHost  atomic.Pointer[handlerhost.Host]
	defaultHost = sync.OnceValues(func() (*handlerhost.Host, error) { return handlerhost.New(handlerhost.Options{}) })
)

// SetHost makes later calls use this host, which may have flags of its own or be a server. Nil restores the default.
func SetHost(host *handlerhost.Host) { chosenHost.Store(host) }

func currentHost() (*handlerhost.Host, error) {
	if host := chosenHost.Load(); host != nil {
		return host, nil
	}
	return defaultHost()
}

func (l Language) isSupported() bool { return l == LanguagePython || l == LanguageNode }

// Execute calls the source's handler(input) in the `plain` style, and gives its result, which may be any JSON value.
//
// The exit code is -1 if the handler never ran, or if the host ended it. An error wraps the context's error if that
// is done, and a [*handlerhost.Error] unless the language is unsupported.
func Execute(
	ctx context.Context, language Language, handlerSource string, input any,
) (output json.RawMessage, stderr string, exitCode int, err error) {
	if !language.isSupported() {
		return nil, "", noExitCode, fmt.Errorf("unsupported language: %s", language)
	}
	host, err := currentHost()
	if err != nil {
		return nil, "", noExitCode, err
	}
	outcome := host.Run(ctx, handlerhost.Request{
		Language: string(language), Source: handlerSource, Style: "plain", ReturnFiles: handlerhost.Ptr(false),
	}, input)
	if outcome.OK {
		return outcome.Output, outcome.Stderr, 0, nil
	}
	stderr, exitCode, err = outcome.Stderr, noExitCode, outcome.Error
	if outcome.ExitCode != nil {
		exitCode = *outcome.ExitCode
	}
	// Given an exit code, engines show only stderr. A handler that exits has written its own reason there.
	if exitCode > 0 && outcome.Error.Kind != "exited" && !strings.Contains(stderr, outcome.Error.Message) {
		stderr += outcome.Error.Message + "\n"
	}
	if done := ctx.Err(); done != nil && !errors.Is(err, done) {
		err = fmt.Errorf("%w: %w", done, err)
	}
	return nil, stderr, exitCode, err
}

// EnvCheck says why [Execute] could not run this language here, or gives nil. It also gives nil for an unsupported
// language, which is for Execute to report.
func EnvCheck(language Language) error {
	if !language.isSupported() {
		return nil
	}
	host, err := currentHost()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(context.Background(), checkTime)
	defer cancel()
	report, err := host.Check(ctx, handlerhost.CheckOptions{Languages: []string{string(language)}})
	if err != nil || report.OK {
		return err
	}
	text := fmt.Sprintf("cannot run %s handlers", language)
	for _, finding := range report.Checks {
		if !finding.OK {
			text += fmt.Sprintf("; %s: %s", finding.Name, finding.Detail)
			if finding.Hint != "" {
				text += " (" + finding.Hint + ")"
			}
		}
	}
	return errors.New(text)
}

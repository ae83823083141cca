//go:build !unix

package handlerhost

import (
	"context"
	"runtime"
)

func private(string, []string) opener {
	return func(context.Context) (*link, *Error) {
		return nil, failure("unavailable", "a private host cannot run on %s", runtime.GOOS).
			hint("set the options URL and Token to use a server")
	}
}

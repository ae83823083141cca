// Package handlerhost runs script handlers in a sandbox, through a private `handler` process or a server.
//
// Every error that a call, a route or a session gives is an [*Error].
package handlerhost

import (
	"context"
	"crypto/tls"
	"encoding/json"
	"errors"
	"slices"
	"sync"
)

// Options say which host to use. The zero value is a private host, from the `handler` on PATH.
type Options struct {
	// Binary is the program to start as a private host.
	Binary string
	// Flags are more flags of `handler serve`, for a private host.
	Flags []string

	// URL names a server: http:// or https:// with an optional path prefix, or unix:PATH.
	URL string
	// Token is the server's token.
	Token Secret
	// TLS replaces the default settings for an https:// URL.
	TLS *tls.Config
}

// A Host runs handlers. It is safe for use by many goroutines, whose calls share one connection.
type Host struct {
	open      opener
	isPrivate bool
	life      context.Context
	end       context.CancelFunc
	running   sync.WaitGroup

	interpreters interpreters

	mu      sync.Mutex
	current *connection
}

// New checks the options. The first call starts the private host or connects, as does the first after a loss.
func New(options Options) (*Host, error) {
	host := &Host{isPrivate: options.URL == ""}
	var err error
	switch {
	case host.isPrivate && (options.Token != "" || options.TLS != nil):
		err = errors.New("the options Token and TLS are for a server, but URL is empty")
	case host.isPrivate:
		host.open = private(options.Binary, slices.Clone(options.Flags))
	case options.Binary != "" || len(options.Flags) > 0:
		err = errors.New("the options Binary and Flags are for a private host, but URL is set")
	default:
		host.open, err = remote(options)
	}
	if err != nil {
		return nil, invalid(err)
	}
	host.life, host.end = context.WithCancel(context.Background())
	return host, nil
}

// Close cancels the calls in flight, and waits for a private host to exit. Later calls fail. The error is always nil.
func (h *Host) Close() error {
	h.mu.Lock()
	h.end()
	h.mu.Unlock()
	h.running.Wait()
	return nil
}

// Run calls a handler and gives the outcome, which is never nil. The input is encoded as by [json.Marshal].
// Cancelling the context kills the call's processes.
func (h *Host) Run(ctx context.Context, request Request, input any) *Outcome {
	call, err := h.prepare(ctx, request)
	if err != nil {
		return err.outcomeOf(request.ID)
	}
	return h.run(ctx, call, request.ID, input)
}

// Call is [Host.Run] for a caller that wants only the result. [Decode] reads it.
func (h *Host) Call(ctx context.Context, request Request, input any) (json.RawMessage, error) {
	outcome := h.Run(ctx, request, input)
	if !outcome.OK {
		return nil, outcome.Error
	}
	return outcome.Output, nil
}

func (h *Host) run(ctx context.Context, call *prepared, id string, input any) *Outcome {
	payload, why := call.encode(id, input)
	if why != nil {
		return invalid(why).outcomeOf(id)
	}
	last, err := h.exchange(ctx, "run", payload, call.listeners)
	if err != nil {
		return err.outcomeOf(id)
	}
	return parseOutcome(ctx, last.payload)
}

func (h *Host) exchange(ctx context.Context, tag string, payload []byte, listeners listeners) (frame, *Error) {
	connection, err := h.connect(ctx)
	if err != nil {
		return frame{}, err
	}
	return connection.exchange(ctx, tag, payload, listeners)
}

// connect gives the connection for new work. It is opened in the background, as no one caller's context may end it.
func (h *Host) connect(ctx context.Context) (*connection, *Error) {
	if ctx.Err() != nil {
		return nil, cancelled(ctx)
	}
	h.mu.Lock()
	if h.life.Err() != nil {
		h.mu.Unlock()
		return nil, failure("unavailable", "the host has been closed")
	}
	current := h.current
	if current == nil || current.isRetired.Load() {
		current = newConnection()
		h.current = current
		h.running.Add(1)
		go func() {
			defer h.running.Done()
			current.serve(h.life, h.open)
		}()
	}
	h.mu.Unlock()
	select {
	case <-current.greeted:
		return current, nil
	case <-current.ended:
		return nil, current.failure(false)
	case <-ctx.Done():
		return nil, cancelled(ctx)
	}
}

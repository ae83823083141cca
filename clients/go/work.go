package handlerhost

import (
	"context"
	"encoding/json"
	"sync"
	"time"
)

// How long a cancelled caller waits for the host's outcome, on top of the request's grace. Tests shorten it.
var cancelTime = 10 * time.Second

// listeners are the caller's side of a call.
type listeners struct {
	functions map[string]Function
	onLog     func(stream, text string)
	onDisplay func(Display)
	grace     time.Duration
}

// work is a call or a request that waits for its last frame.
type work struct {
	listeners
	connection *connection
	// ctx is the caller's, and also ends when the work does.
	ctx     context.Context
	arrived chan struct{}

	mu sync.Mutex
	// The host's limit on logs bounds this queue.
	frames []frame
}

// exchange sends a piece of work, and gives its last frame.
func (c *connection) exchange(ctx context.Context, tag string, payload []byte, listeners listeners) (frame, *Error) {
	ctx, end := context.WithCancel(ctx)
	defer end()
	id := c.lastID.Add(1)
	work := &work{listeners: listeners, connection: c, ctx: ctx, arrived: make(chan struct{}, 1)}
	c.inFlight.Store(id, work)
	defer c.inFlight.Delete(id)
	if err := c.send(ctx, frame{tag, id, payload}); err != nil {
		return frame{}, err
	}
	// This also cancels the call while onLog is busy, or after it has panicked.
	spare := context.AfterFunc(ctx, func() { c.send(context.Background(), frame{"cancel", id, nil}) })
	last, err := work.wait()
	if err == nil {
		spare()
	}
	return last, err
}

func (w *work) receive(frame frame) {
	if frame.tag == "call" {
		go w.answer(frame)
		return
	}
	w.mu.Lock()
	w.frames = append(w.frames, frame)
	w.mu.Unlock()
	select {
	case w.arrived <- struct{}{}:
	default:
	}
}

func (w *work) wait() (frame, *Error) {
	cancel := w.ctx.Done()
	var tooLate <-chan time.Time
	for {
		var err *Error
		select {
		case <-w.arrived:
		case <-cancel:
			timer := time.NewTimer(w.grace + cancelTime)
			defer timer.Stop()
			cancel, tooLate = nil, timer.C
		case <-tooLate:
			err = cancelled(w.ctx).started(true)
		case <-w.connection.ended:
			err = w.connection.failure(true)
		}
		// What has arrived counts first, as the last frame may be among it.
		if last, isDone := w.deliver(); isDone {
			return last, nil
		}
		if err != nil {
			return frame{}, err
		}
	}
}

// deliver passes on the logs and displays that have arrived, and gives the last frame if that has.
func (w *work) deliver() (last frame, isDone bool) {
	w.mu.Lock()
	frames := w.frames
	w.frames = nil
	w.mu.Unlock()
	for _, frame := range frames {
		if frame.tag == "outcome" || frame.tag == "response" {
			return frame, true
		}
		var text string
		var display Display
		if frame.tag == "display" {
			if w.onDisplay != nil && json.Unmarshal(frame.payload, &display) == nil {
				w.onDisplay(display)
			}
		} else if w.onLog != nil && json.Unmarshal(frame.payload, &text) == nil {
			w.onLog(frame.tag, text)
		}
	}
	return last, false
}

package handlerhost

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"
)

const (
	protocol   = 1
	bufferSize = 64 << 10
	openTime   = 60 * time.Second
)

// A link is a socket on which a host is about to say hello.
type link struct {
	socket net.Conn
	reader *bufio.Reader
	// finish runs once the socket is closed. It frees what lies behind it, and explains the error that ended it.
	finish func(why error, wasGreeted bool) *Error
}

type opener func(ctx context.Context) (*link, *Error)

// A connection carries many pieces of work. Its reader never waits for any of them.
type connection struct {
	// isRetired says that new work needs another connection.
	isRetired atomic.Bool
	lastID    atomic.Uint64
	// inFlight maps each id to its *work.
	inFlight sync.Map
	outgoing chan frame

	greeted chan struct{}
	// maxLength is set before greeted is closed.
	maxLength int64

	ended chan struct{}
	// why is set before ended is closed.
	why *Error
}

func newConnection() *connection {
	return &connection{outgoing: make(chan frame), greeted: make(chan struct{}), ended: make(chan struct{})}
}

// failure is for work that the end of the connection has cut short.
func (c *connection) failure(wasSent bool) *Error { return c.why.clone().started(wasSent) }

// serve opens the connection and reads from it, until it is lost or life is cancelled.
func (c *connection) serve(life context.Context, open opener) {
	c.why = c.openAndRead(life, open)
	if life.Err() != nil {
		c.why = failure("cancelled", "the host was closed")
	}
	c.isRetired.Store(true)
	close(c.ended)
}

func (c *connection) openAndRead(life context.Context, open opener) *Error {
	opening, stopOpening := context.WithTimeout(life, openTime)
	defer stopOpening()
	link, refused := open(opening)
	if refused != nil {
		return refused
	}
	hangUp := func() { link.socket.Close() }
	defer context.AfterFunc(life, hangUp)()

	keepOpen := context.AfterFunc(opening, hangUp)
	err := c.readHello(link.reader)
	if !keepOpen() {
		err = fmt.Errorf("no greeting came: %w", opening.Err())
	}
	wasGreeted := err == nil
	if wasGreeted {
		close(c.greeted)
		go c.write(link.socket)
		err = c.read(link.reader)
	}
	c.isRetired.Store(true)
	hangUp()
	explained := link.finish(err, wasGreeted)
	// An *Error explains itself.
	errors.As(err, &explained)
	return explained
}

func (c *connection) readHello(reader *bufio.Reader) error {
	first, err := readFrame(reader)
	if err != nil {
		return err
	}
	var hello struct {
		Protocol  json.RawMessage
		Version   string
		MaxLength int64 `json:"max_length"`
	}
	err = json.Unmarshal(first.payload, &hello)
	if first.tag != "hello" || hello.Protocol == nil {
		return errNotFrame
	}
	if string(hello.Protocol) != fmt.Sprint(protocol) {
		const text = "the host, version %s, speaks protocol %s, and this client speaks protocol %d"
		return failure("unavailable", text, hello.Version, hello.Protocol, protocol).
			hint("use a client of the host's version")
	}
	c.maxLength = hello.MaxLength
	return err
}

func (c *connection) read(reader *bufio.Reader) error {
	for {
		frame, err := readFrame(reader)
		if err != nil {
			return err
		}
		switch frame.tag {
		case "draining":
			c.isRetired.Store(true)
		case "error":
			return fmt.Errorf("the host reported %s", frame.payload)
		case "stdout", "stderr", "display", "call", "outcome", "response":
			if found, isKnown := c.inFlight.Load(frame.id); isKnown {
				found.(*work).receive(frame)
			}
		}
	}
}

// write has a goroutine of its own, so that a caller can give up without leaving half a frame on the socket.
func (c *connection) write(socket io.Writer) {
	writer := bufio.NewWriterSize(socket, bufferSize)
	for {
		select {
		case frame := <-c.outgoing:
			// The reader ends the connection, once it has read what the host sent before it left.
			if writeFrame(writer, frame) != nil {
				c.isRetired.Store(true)
			}
		case <-c.ended:
			return
		}
	}
}

// send fails only if none of the frame has been sent.
func (c *connection) send(ctx context.Context, frame frame) *Error {
	if length := int64(len(frame.payload)); length > c.maxLength {
		const text = "%d bytes of JSON are more than the %d that the host takes"
		return failure("invalid_request", text, length, c.maxLength).
			hint("send less, or raise the host's serve.max_body")
	}
	select {
	case c.outgoing <- frame:
		return nil
	case <-c.ended:
		return c.failure(false)
	case <-ctx.Done():
		return cancelled(ctx)
	}
}

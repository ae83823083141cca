//go:build unix

package handlerhost

import (
	"bufio"
	"context"
	"errors"
	"io"
	"io/fs"
	"net"
	"os"
	"os/exec"
	"strings"
	"syscall"
	"time"
)

const (
	// How long a private host may take to exit once its socket is closed. Its sessions can need 5 s.
	exitTime  = 10 * time.Second
	maxStderr = 8 << 10
)

// A process is a private host.
type process struct {
	command *exec.Cmd
	stderr  head
	exited  chan struct{}
}

func private(binary string, flags []string) opener {
	if binary == "" {
		binary = "handler"
	}
	return func(context.Context) (*link, *Error) {
		link, err := start(exec.Command(binary, append([]string{"serve", "--private"}, flags...)...))
		if err == nil {
			return link, nil
		}
		failed := failure("unavailable", "cannot start a private host: %w", err)
		if errors.Is(err, exec.ErrNotFound) || errors.Is(err, fs.ErrNotExist) {
			failed.hint("put `handler` on PATH, or set the option Binary to its path")
		}
		return nil, failed
	}
}

func start(command *exec.Cmd) (*link, error) {
	ours, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	defer ours.Close()
	defer theirs.Close()
	socket, err := net.FileConn(ours)
	if err != nil {
		return nil, err
	}
	host := &process{command: command, exited: make(chan struct{})}
	command.Stdin, command.Stderr, command.WaitDelay = theirs, &host.stderr, time.Second
	// Ctrl-C is for this program to act on. The host watches its parent itself: Pdeathsig would follow a thread.
	command.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	if err := command.Start(); err != nil {
		socket.Close()
		return nil, err
	}
	go func() {
		command.Wait()
		// Ends the reader even if a child of a wrapper script still holds the other end.
		socket.(*net.UnixConn).CloseRead()
		close(host.exited)
	}()
	return &link{socket, bufio.NewReaderSize(socket, bufferSize), host.finish}, nil
}

func socketPair() (ours, theirs *os.File, err error) {
	// No other goroutine's child may inherit them.
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	pair, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	syscall.CloseOnExec(pair[0])
	syscall.CloseOnExec(pair[1])
	return os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket"), nil
}

func (p *process) finish(why error, wasGreeted bool) *Error {
	timer := time.AfterFunc(exitTime, func() { p.command.Process.Kill() })
	<-p.exited
	timer.Stop()
	ending := p.command.ProcessState.String()
	if why != io.EOF && !errors.Is(why, syscall.ECONNRESET) {
		ending = why.Error() + "; " + ending
	}
	said := strings.TrimSpace(string(p.stderr))
	if said != "" {
		ending += ": " + said
	}
	switch {
	case wasGreeted:
		return failure("unavailable", "the private host ended: %s", ending).retryable(true)
	case strings.Contains(said, "unexpected argument '--private'"):
		return failure("unavailable", "%s is too old to be a private host: it does not know --private", p.command.Path).
			hint("upgrade it, or set the option Binary to a newer one")
	}
	return failure("unavailable", "the private host did not start: %s", ending)
}

// head keeps the start of what is written to it.
type head []byte

func (h *head) Write(data []byte) (int, error) {
	*h = append(*h, data[:min(len(data), maxStderr-len(*h))]...)
	return len(data), nil
}

package handlerhost

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"
)

// A frame's header is trusted for an allocation of this size. Past it, the memory grows with the data.
const maxAllocation = 64 << 20

var errNotFrame = errors.New("the other side does not speak the connection protocol")

type frame struct {
	tag     string
	id      uint64
	payload []byte
}

func readFrame(reader *bufio.Reader) (frame, error) {
	line, err := reader.ReadSlice('\n')
	if err == bufio.ErrBufferFull {
		err = errNotFrame
	}
	if err != nil {
		return frame{}, err
	}
	words := strings.Fields(string(line))
	if len(words) != 3 {
		return frame{}, errNotFrame
	}
	id, badID := strconv.ParseUint(words[1], 10, 64)
	length, badLength := strconv.ParseUint(words[2], 10, 63)
	if badID != nil || badLength != nil {
		return frame{}, errNotFrame
	}
	payload := bytes.NewBuffer(make([]byte, 0, min(length, maxAllocation)+bytes.MinRead))
	_, err = io.CopyN(payload, reader, int64(length))
	return frame{words[0], id, payload.Bytes()}, err
}

func writeFrame(writer *bufio.Writer, frame frame) error {
	// The writer keeps its first error for Flush.
	fmt.Fprintf(writer, "%s %d %d\n", frame.tag, frame.id, len(frame.payload))
	writer.Write(frame.payload)
	return writer.Flush()
}

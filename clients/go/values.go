package handlerhost

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
)

// Decode is [json.Unmarshal], except that a number in an `any` becomes a [json.Number], which keeps every digit.
func Decode(value json.RawMessage, target any) error {
	decoder := json.NewDecoder(bytes.NewReader(value))
	decoder.UseNumber()
	if err := decoder.Decode(target); err != nil {
		return err
	}
	if _, err := decoder.Token(); err != io.EOF {
		return errors.New("more text follows the JSON value")
	}
	return nil
}

// encode is json.Marshal without the escapes for HTML, which make markup up to six times as long.
func encode(value any) ([]byte, error) {
	var buffer bytes.Buffer
	encoder := json.NewEncoder(&buffer)
	encoder.SetEscapeHTML(false)
	err := encoder.Encode(value)
	return bytes.TrimSuffix(buffer.Bytes(), []byte("\n")), err
}

// Ptr points to a value, for the optional fields in which false or 0 differs from the default.
func Ptr[T any](value T) *T { return &value }

// A Secret is text that is hidden when it is printed or logged.
type Secret string

// Format prints a placeholder, whatever the verb.
func (Secret) Format(state fmt.State, _ rune) { fmt.Fprint(state, "[hidden]") }

// MarshalText fails, because a placeholder in encoded data would pass for the value.
func (Secret) MarshalText() ([]byte, error) {
	return nil, errors.New("a Secret must be converted to a string to be encoded")
}

package link

import "errors"

var ErrSlotMoving = errors.New("x")

package quirks

import "testing"

func TestOnlyEarly535GarblesProcessLists(t *testing.T) {
	for version, garbles := range map[string]bool{
		"535.54.03": true, "535.86.10": true, "535.98": true, "535.104.05": false, "535.261.03": false, "550.54.14": false, "525.60.13": false, "": false,
	} {
		if err := ProcessLists(version); (err != nil) != garbles {
			t.Errorf("%q: %v", version, err)
		}
	}
}

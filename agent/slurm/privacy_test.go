package slurm

import (
	"slices"
	"testing"
	"time"
)

func TestControllerIsRead(t *testing.T) {
	got, err := parseController("BOOT_TIME               = 1800000000\nMinJobAge               = 300 sec\n")
	if err != nil || got.Started.Unix() != 1_800_000_000 || got.MinJobAge != 5*time.Minute {
		t.Errorf("got %+v, %v", got, err)
	}
}

func TestPrivacyIsRead(t *testing.T) {
	const user = "SlurmUser               = slurm(64030)\n"
	for config, want := range map[string]Privacy{
		user + "PrivateData = none\nAccountingStorageType = (null)\n":                                   {SlurmUID: 64030},
		user + "PrivateData = accounts,jobs,usage\nAccountingStorageType = accounting_storage/slurmdbd": {true, true, 64030},
	} {
		if got, err := parsePrivacy(config); err != nil || got != want {
			t.Errorf("%q gave %+v, %v", config, got, err)
		}
	}
	if _, err := parsePrivacy(user); err == nil {
		t.Error("a configuration without PrivateData was taken as public")
	}
}

func TestRightsAreThoseOfTheUserAskedAbout(t *testing.T) {
	const users = "root|Administrator|\nann|None|bio,chem\nbob|Operator|\n"
	if ann := parseRights(users, "ann"); ann.Operator || !slices.Equal(ann.Coordinates, []string{"bio", "chem"}) {
		t.Errorf("ann has %+v", ann)
	}
	if !parseRights(users, "bob").Operator || parseRights(users, "cy").Operator {
		t.Error("bob, and not cy, should be an operator")
	}
}

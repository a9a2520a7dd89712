package config

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/go-viper/mapstructure/v2"
	"github.com/spf13/viper"
	"go.yaml.in/yaml/v3"

	"cotenant/agent/config/site"
	"cotenant/agent/internal/policy"
	"cotenant/agent/share"
)

// Load reads and checks a config file. Only the default file may be absent.
func Load(path string) (Config, error) {
	text, err := site.ReadFile(path)
	if errors.Is(err, os.ErrNotExist) && path == site.DefaultPath {
		return Defaults(), nil
	}
	if err != nil {
		return Config{}, fmt.Errorf("read the config: %w", err)
	}
	config, err := Parse(text)
	if err != nil {
		return Config{}, fmt.Errorf("%s: %w", path, err)
	}
	return config, nil
}

// Parse reads and checks a config. Its error names every key at fault.
func Parse(text []byte) (Config, error) {
	file := viper.New()
	file.SetConfigType("yaml")
	if err := file.ReadConfig(bytes.NewReader(text)); err != nil {
		return Config{}, fmt.Errorf("not YAML (write `key: value`, and indent with spaces): %w", err)
	}
	if err := checkNothingIsDropped(text); err != nil {
		return Config{}, err
	}
	config := Defaults()
	var decoded mapstructure.Metadata
	err := file.Unmarshal(&config, viper.DecodeHook(decodeScalar), func(c *mapstructure.DecoderConfig) {
		c.Metadata = &decoded
		c.WeaklyTypedInput = false
	})
	if err != nil {
		if causes := errors.Unwrap(err); causes != nil {
			err = causes // without the decoder's heading
		}
		return Config{}, err
	}
	config.Memory.ContextReserveGiven = file.IsSet("memory.context_reserve")
	var problems []error
	slices.Sort(decoded.Unused)
	for _, key := range decoded.Unused {
		problems = append(problems, unknownKey(key))
	}
	if err := errors.Join(append(problems, config.validate()...)...); err != nil {
		return Config{}, err
	}
	return config, nil
}

// checkNothingIsDropped finds what viper would pass over in silence: a second document, a key given
// twice in different case, and an unknown key with no value.
func checkNothingIsDropped(text []byte) error {
	documents := yaml.NewDecoder(bytes.NewReader(text))
	var first, second map[string]any
	_ = documents.Decode(&first) // viper has read it
	if documents.Decode(&second) == nil && len(second) > 0 {
		return errors.New("settings after a second --- would be ignored: remove that line")
	}
	if err := checkPolicyNames(text); err != nil {
		return err
	}
	known := map[string]any{}
	if err := mapstructure.Decode(Defaults(), &known); err != nil {
		return err
	}
	seen := map[string]bool{}
	for key, value := range first {
		key = strings.ToLower(key)
		if seen[key] {
			return fmt.Errorf("%.60s is given twice: keep one", key)
		}
		if _, ok := known[key]; !ok && value == nil {
			return unknownKey(key)
		}
		if key == "policies" {
			if err := checkPolicyForm(value); err != nil {
				return err
			}
		}
		seen[key] = true
	}
	return nil
}

func unknownKey(key string) error {
	if err := unknownPolicyKey(key); err != nil {
		return err
	}
	return fmt.Errorf("unknown key %.60q: the cotenant.yaml that ships lists every key", key)
}

// decodeScalar reads values in the forms that people write.
func decodeScalar(from, to reflect.Type, value any) (any, error) {
	if (from.Kind() == reflect.Map || from.Kind() == reflect.Slice) && to != reflect.TypeFor[policy.Amount]() {
		return value, nil
	}
	text := strings.TrimSpace(fmt.Sprint(value))
	switch to {
	case reflect.TypeFor[time.Duration]():
		return share.ParseDuration(text)
	case reflect.TypeFor[Size]():
		return share.ParseSize(text)
	case reflect.TypeFor[share.Mode]():
		return share.ParseMode(text)
	case reflect.TypeFor[policy.Amount]():
		return policy.ParseAmount(text)
	case reflect.TypeFor[policy.Factor]():
		return policy.ParseFactor(text)
	case reflect.TypeFor[policy.Percent]():
		return share.ParsePercent(text)
	case reflect.TypeFor[policy.Patience]():
		return policy.ParsePatience(text)
	case reflect.TypeFor[bool]():
		return share.ParseSwitch(text)
	case reflect.TypeFor[string]():
		return text, nil
	case reflect.TypeFor[[]string]():
		return strings.FieldsFunc(text, func(r rune) bool { return r == ',' || r == ';' || r == ' ' }), nil
	default:
		return value, nil
	}
}

// validate also brings words to their usual case.
func (c *Config) validate() []error {
	problems := []error{
		oneOf("on_agent_down", &c.OnAgentDown, site.Fail, site.Run),
		oneOf("log_level", &c.LogLevel, "debug", "info", "warning", "error"),
		oneOf("memory.watchdog", &c.Memory.Watchdog, WatchdogKill, WatchdogWarn),
		absolute("run_dir", c.RunDir),
		absolute("state_dir", c.StateDir),
		absolute("driver_root", c.DriverRoot),
		within("agent_wait", c.AgentWait, 0, 5*time.Minute),
		within("sample_interval", c.SampleInterval, 100*time.Millisecond, time.Minute),
		within("memory.context_reserve", c.Memory.ContextReserve, 0, maxContextReserve),
		within("memory.max_growths", c.Memory.MaxGrowths, 0, 10),
		within("timeslice.max_quota", c.Timeslice.MaxQuota, 0, time.Second),
		within("timeslice.switch_cost", c.Timeslice.SwitchCost, 0, time.Millisecond),
		within("mig.batch_wait", c.MIG.BatchWait, 0, 5*time.Minute),
		within("mig.srun_wait", c.MIG.SrunWait, 0, 5*time.Minute),
		within("live.interval", c.Live.Interval, time.Second, day),
		within("live.updates_per_minute", c.Live.UpdatesPerMinute, 0, 600),
		within("live.cluster_updates_per_minute", c.Live.ClusterUpdatesPerMinute, 1, 60000),
	}
	for i, gpu := range c.GPUs {
		if gpu.Match == "" {
			problems = append(problems, fmt.Errorf("gpus[%d].match is missing: give a UUID, a device file or a Slurm Type", i))
		}
		if gpu.ContextReserve != nil {
			problems = append(problems, within(fmt.Sprintf("gpus[%d].context_reserve", i), *gpu.ContextReserve, 0, maxContextReserve))
		}
	}
	return slices.Concat(problems, c.CPU.validate(), c.Pack.validate(), c.History.validate(), c.Idle.validate(), c.Guests.validate(),
		validatePolicies(c.Policies))
}

const maxContextReserve = Size(8 * share.GiB)

func (s Size) String() string { return share.FormatSize(uint64(s)) }

func oneOf(key string, value *string, choices ...string) error {
	for _, choice := range choices {
		if strings.EqualFold(*value, choice) {
			*value = choice
			return nil
		}
	}
	return fmt.Errorf("%s: %.40q is not one of %s", key, *value, strings.Join(choices, ", "))
}

func absolute(key, path string) error {
	if !filepath.IsAbs(path) {
		return fmt.Errorf("%s: %.100q must be a full path, starting with /", key, path)
	}
	return nil
}

func within[T ~int | ~int64 | ~uint64](key string, value, least, most T) error {
	if value < least || value > most {
		return fmt.Errorf("%s: %v must be from %v to %v", key, value, least, most)
	}
	return nil
}

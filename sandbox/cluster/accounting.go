package cluster

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"os/user"
	"strings"

	"cotenant/agent/setup"
	"cotenant/agent/slurm"
)

// configureAccounting writes what slurmdbd needs, and returns the lines for slurm.conf.
func (c *Cluster) configureAccounting(guests guestLayout) ([]string, error) {
	if !c.Accounting {
		return nil, nil
	}
	for _, program := range []string{"mariadbd", "mariadb-install-db", "slurmdbd"} {
		if _, err := c.findProgram(program); err != nil {
			return nil, fmt.Errorf("--accounting: %w", err)
		}
	}
	host, hostErr := os.Hostname()
	account, userErr := user.Current()
	if err := errors.Join(hostErr, userErr); err != nil {
		return nil, err
	}
	port := FreePort()
	lines := []string{
		"DbdHost=localhost", "DbdAddr=127.0.0.1", fmt.Sprint("DbdPort=", port),
		"SlurmUser=" + account.Username, "AuthInfo=socket=" + c.MungeSocket(), "PidFile=" + c.Path("run", "slurmdbd.pid"),
		"StorageType=accounting_storage/mysql", "StorageHost=localhost", "StorageUser=slurm",
	}
	if c.Site {
		lines = append(lines, privateData)
	}
	if hosts, err := os.ReadFile("/etc/hosts"); err == nil && onlyLoopback(string(hosts), host) {
		lines = append(lines, "CommunicationParameters=NoInAddrAny") // it binds to the host's name, or else to every address
	}
	if err := os.WriteFile(c.Path("etc", "slurmdbd.conf"), []byte(strings.Join(lines, "\n")+"\n"), 0o600); err != nil {
		return nil, err
	}
	tres, licences := "gres/gpu,gres/"+layout{Cluster: c}.Shared(), ""
	if guests.GRES != "" {
		tres += ",gres/" + guests.GRES
	}
	if !c.Stock {
		tres, licences = tres+","+slurm.MilliGPUTRES, "Licenses="+setup.MilliGPULicences
	}
	return []string{
		"AccountingStorageType=accounting_storage/slurmdbd", "AccountingStorageHost=127.0.0.1",
		fmt.Sprint("AccountingStoragePort=", port), "AccountingStoragePass=" + c.MungeSocket(),
		"AccountingStorageTRES=" + tres, licences,
	}, nil
}

// startAccounting runs after munged is up and before slurmctld starts.
func (c *Cluster) startAccounting(ctx context.Context) error {
	if !c.Accounting {
		return nil
	}
	if err := c.startMariaDB(ctx); err != nil {
		return err
	}
	return c.StartSlurmdbd(ctx)
}

func (c *Cluster) mariaDBSocket() string { return c.Path("mariadb", "socket") }

// startMariaDB starts a server with no passwords and no port: only a socket in a folder that nobody else can enter.
func (c *Cluster) startMariaDB(ctx context.Context) error {
	dir := c.Path("mariadb")
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	args := []string{
		"--no-defaults", "--datadir=" + dir, "--tmpdir=" + dir,
		// Nothing here has to outlive the sandbox.
		"--debug-no-sync", "--innodb-flush-method=nosync", "--innodb-flush-log-at-trx-commit=0", "--innodb-doublewrite=0",
		"--innodb-file-per-table=0", "--innodb-log-file-size=16M", "--innodb-buffer-pool-size=64M", "--innodb-use-native-aio=0",
		"--innodb-stats-persistent=0", "--innodb-lock-wait-timeout=900", "--key-buffer-size=1M", "--aria-pagecache-buffer-size=4M",
	}
	// Without the system tables slurmdbd starts, but lacks its stored procedures, and a new user crashes slurmctld.
	install := c.Command(ctx, "mariadb-install-db", append(args, "--skip-test-db", "--skip-name-resolve")...)
	if output, err := install.CombinedOutput(); err != nil {
		return fmt.Errorf("mariadb-install-db: %w\n%s", err, output)
	}
	args = append(args, "--socket="+c.mariaDBSocket(), "--skip-networking", "--skip-grant-tables")
	if os.Geteuid() == 0 {
		args = append(args, "--user=root")
	}
	if err := c.Spawn("mariadbd", nil, "mariadbd", args...); err != nil {
		return err
	}
	return c.Await(ctx, "mariadbd", func() bool {
		conn, err := net.Dial("unix", c.mariaDBSocket())
		return err == nil && conn.Close() == nil
	})
}

// StartSlurmdbd starts slurmdbd, also after Kill("slurmdbd"), and returns when it answers.
func (c *Cluster) StartSlurmdbd(ctx context.Context) error {
	if err := c.Spawn("slurmdbd", []string{"MYSQL_UNIX_PORT=" + c.mariaDBSocket()}, "slurmdbd", "-D"); err != nil {
		return err
	}
	return c.Await(ctx, "slurmdbd", func() bool { return c.Command(ctx, "sacctmgr", "--noheader", "show", "tres").Run() == nil })
}

{
  description = "MCP server for SearXNG search and reading URLs as Markdown";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    let
      inherit (builtins.fromTOML (builtins.readFile ./pyproject.toml)) project;

      # Matched line by line: a pattern that spans the whole file can overflow the regex engine's stack.
      version =
        let
          lines = builtins.filter builtins.isString (builtins.split "\n" (builtins.readFile ./searxng_mcp.py));
          matches = builtins.filter builtins.isList (map (builtins.match ''__version__ = "([^"]+)".*'') lines);
        in
        if matches == [ ] then throw "searxng_mcp.py sets no __version__" else builtins.head (builtins.head matches);

      eachSystem =
        f:
        nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" "aarch64-darwin" ] (
          system: f system nixpkgs.legacyPackages.${system}
        );

      # Those of the named packages that this nixpkgs has.
      available = ps: builtins.concatMap (name: nixpkgs.lib.optional (ps ? ${name}) ps.${name});

      # nixpkgs ships the 2.x SDK as mcp_2 for as long as mcp means 1.x.
      dependencies =
        ps:
        [ (ps.mcp_2 or ps.mcp) ps.anyio ps.httpx ps.lxml ps.pypdfium2 ]
        ++ available ps [ "httpcore" "sniffio" "firecrawl-anydoc" ];
      testDependencies = ps: [ ps.trustme ] ++ available ps [ "markdown-it-py" ];
      shellDependencies =
        ps: dependencies ps ++ testDependencies ps ++ [ ps.mypy ps.pytest ] ++ available ps [ "types-lxml" ];
    in
    {
      packages = eachSystem (
        _: pkgs: {
          default = pkgs.python3Packages.buildPythonApplication {
            pname = "searxng-mcp";
            inherit version;
            pyproject = true;
            src = self;
            build-system = [ pkgs.python3Packages.hatchling ];
            dependencies = dependencies pkgs.python3Packages;
            # cacert: the builder points SSL_CERT_FILE at a file that does not exist.
            nativeCheckInputs = [ pkgs.python3Packages.pytestCheckHook pkgs.cacert ] ++ testDependencies pkgs.python3Packages;
            pythonImportsCheck = [ "searxng_mcp" ];
            __darwinAllowLocalNetworking = true;
            meta = {
              inherit (project) description;
              license = nixpkgs.lib.licenses.mit;
              mainProgram = "searxng-mcp";
            };
          };
        }
      );

      apps = eachSystem (
        system: _: {
          default = {
            type = "app";
            program = nixpkgs.lib.getExe self.packages.${system}.default;
          };
        }
      );

      devShells = eachSystem (
        _: pkgs: {
          default = pkgs.mkShell {
            packages = [ (pkgs.python3.withPackages shellDependencies) pkgs.ruff ];
          };
        }
      );

      checks = eachSystem (system: _: { package = self.packages.${system}.default; });

      nixosModules.default =
        { config, lib, pkgs, ... }:
        let
          inherit (lib) mkOption types;
          cfg = config.services.searxng-mcp;

          secretFile =
            description:
            mkOption {
              inherit description;
              # A string, because a path literal would be copied into the world-readable store.
              type = types.nullOr (types.strMatching "/.+");
              default = null;
            };
          secrets = lib.filterAttrs (_: file: file != null) {
            SEARXNG_URL = cfg.searxngUrlFile;
            JINA_API_KEY = cfg.jinaApiKeyFile;
            SEARXNG_MCP_TOKEN = cfg.authTokenFile;
          };
          searxPort = config.services.searx.settings.server.port or 8888;
        in
        {
          options.services.searxng-mcp = {
            enable = lib.mkEnableOption "the SearXNG MCP server";
            package = mkOption {
              type = types.package;
              default = self.packages.${pkgs.stdenv.hostPlatform.system}.default;
              defaultText = lib.literalExpression "searxng-mcp.packages.\${system}.default";
              description = "Package to run.";
            };
            host = mkOption {
              type = types.str;
              default = "127.0.0.1";
              description = "Address to listen on.";
            };
            port = mkOption {
              type = types.port;
              default = 3009;
              description = "Port to listen on.";
            };
            searxngUrl = mkOption {
              type = types.str;
              default = "http://127.0.0.1:8888";
              example = "https://search.example.org";
              description = "SearXNG instance, or several separated by commas. It enters the store: no password here.";
            };
            localSearx = lib.mkEnableOption "a local services.searx with JSON on and a generated secret, as the backend";
            openFirewall = lib.mkEnableOption "the firewall rule for the port";
            searxngUrlFile = secretFile "File holding a SearXNG URL with a password, in place of searxngUrl.";
            jinaApiKeyFile = secretFile "File holding the Jina Reader API key.";
            authTokenFile = secretFile "File holding the bearer token clients must send.";
            environment = mkOption {
              type = types.attrsOf types.str;
              default = { };
              description = "Further settings as environment variables. Not for secrets.";
            };
          };

          config = lib.mkIf cfg.enable {
            assertions = [
              {
                assertion = builtins.elem cfg.host [ "127.0.0.1" "::1" "localhost" ] || cfg.authTokenFile != null;
                message = "services.searxng-mcp: listening beyond loopback needs authTokenFile.";
              }
              {
                assertion = builtins.match ".*@.*" cfg.searxngUrl == null;
                message = "services.searxng-mcp: a password in searxngUrl would enter the store; use searxngUrlFile.";
              }
              {
                # Older releases don't fill in $VARIABLE, so the placeholder itself would be the secret key.
                assertion =
                  !cfg.localSearx
                  || builtins.compareVersions (lib.trivial.release or "25.11") "25.11" >= 0
                  || config.services.searx.settings.server.secret_key != "$GENERATED_SEARX_SECRET";
                message = "services.searxng-mcp: before NixOS 25.11, localSearx needs services.searx.settings.server.secret_key, like \"@NAME@\" with an environmentFile.";
              }
            ];

            services.searx = lib.mkIf cfg.localSearx {
              enable = true;
              settings.search.formats = [ "html" "json" ];
              # searx-init fills this in as it writes the settings to /run, where uWSGI reads them too.
              # The variable is not SEARXNG_SECRET, which stays the user's and overrides the settings.
              settings.server.secret_key = lib.mkDefault "$GENERATED_SEARX_SECRET";
            };
            systemd.services.searx-init = lib.mkIf cfg.localSearx {
              requires = [ "searxng-mcp-secret.service" ];
              after = [ "searxng-mcp-secret.service" ];
              # A list, so that it joins services.searx.environmentFile instead of conflicting with it.
              serviceConfig.EnvironmentFile = [ "/var/lib/searxng-mcp-secret/env" ];
            };
            systemd.services.searxng-mcp-secret = lib.mkIf cfg.localSearx {
              description = "Secret key for the local SearXNG";
              script = ''
                cd "$STATE_DIRECTORY"
                if [ ! -s env ]; then
                  key=$(od -An -N32 -tx1 /dev/urandom)
                  echo "GENERATED_SEARX_SECRET=$(echo "$key" | tr -d ' \n')" >env.new
                  mv env.new env
                fi
              '';
              serviceConfig = {
                Type = "oneshot";
                DynamicUser = true;
                StateDirectory = "searxng-mcp-secret";
                StateDirectoryMode = "0700";
                UMask = "0077";
              };
            };
            services.searxng-mcp.searxngUrl = lib.mkIf cfg.localSearx (
              lib.mkDefault "http://127.0.0.1:${toString searxPort}"
            );
            networking.firewall.allowedTCPPorts = lib.optional cfg.openFirewall cfg.port;

            systemd.services.searxng-mcp = {
              description = "SearXNG MCP server";
              wantedBy = [ "multi-user.target" ];
              after = [ "network.target" ] ++ lib.optional cfg.localSearx "searx.service";
              environment =
                {
                  SEARXNG_MCP_TRANSPORT = "http";
                  SEARXNG_MCP_HOST = cfg.host;
                  SEARXNG_MCP_PORT = toString cfg.port;
                }
                // lib.optionalAttrs (cfg.searxngUrlFile == null) { SEARXNG_URL = cfg.searxngUrl; }
                // lib.mapAttrs' (name: _: lib.nameValuePair "${name}_FILE" "%d/${name}") secrets
                // cfg.environment;
              serviceConfig = {
                ExecStart = lib.getExe cfg.package;
                LoadCredential = lib.mapAttrsToList (name: file: "${name}:${file}") secrets;
                Restart = "on-failure";
                RestartSec = 2;
                DynamicUser = true;
                UMask = "0077";
                CapabilityBoundingSet = "";
                ProtectSystem = "strict";
                ProtectProc = "invisible";
                ProcSubset = "pid";
                # AF_UNIX reaches the name-service daemon; glibc's resolver uses AF_NETLINK.
                RestrictAddressFamilies = [ "AF_INET" "AF_INET6" "AF_UNIX" "AF_NETLINK" ];
                SystemCallArchitectures = "native";
                SystemCallFilter = [ "@system-service" "~@privileged" ];
                SystemCallErrorNumber = "EPERM";
              }
              // lib.genAttrs [
                "LockPersonality" "NoNewPrivileges" "PrivateDevices" "PrivateTmp" "PrivateUsers"
                "PrivateMounts" "ProtectClock" "ProtectControlGroups" "ProtectHome" "ProtectHostname"
                "ProtectKernelLogs" "ProtectKernelModules" "ProtectKernelTunables"
                "RestrictNamespaces" "RestrictRealtime" "RestrictSUIDSGID"
              ] (_: true);
            };
          };
        };
    };
}

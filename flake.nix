{
  description = "seamkit's development shell: real servers from Nix, and no Docker";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-26.05";

  outputs = { self, nixpkgs }:
    let
      systems = [ "x86_64-linux" "aarch64-linux" "x86_64-darwin" "aarch64-darwin" ];

      shell = pkgs: pkgs.mkShell {
        # Left out, as nixpkgs marks them unfree: SurrealDB, of which it has only 2.x, and MongoDB (mongodb-ce).
        packages = with pkgs; [
          python312 uv gnumake
          postgresql_17 redis garage_2 wiremock apacheKafka jre_headless
          mysql84 rabbitmq-server opensearch mailpit
        ];

        SEAMKIT_PROVIDER = "native";
        SEAMKIT_BINARIES = "path";
        UV_PYTHON = pkgs.python312.interpreter;
        UV_PYTHON_DOWNLOADS = "never";
        # Apart from .venv, which may belong to another interpreter.
        VENV = ".venv-nix";

        # Binary wheels expect these libraries of the system.
        shellHook = nixpkgs.lib.optionalString pkgs.stdenv.isLinux ''
          export LD_LIBRARY_PATH=${nixpkgs.lib.makeLibraryPath [ pkgs.zlib pkgs.stdenv.cc.cc.lib ]}
        '' + ''
          make --silent setup && source "$VENV/bin/activate"
        '';
      };
    in
    {
      devShells = nixpkgs.lib.genAttrs systems (system: { default = shell nixpkgs.legacyPackages.${system}; });
    };
}
